//! The processor's floating-point mode, which belongs to a thread and passes to those that it starts.
//!
//! A program may flush denormals to zero (`torch.set_flush_denormal`, or any library built with
//! `-ffast-math`) or round otherwise than to nearest. Sums must not depend on that.

use std::marker::PhantomData;

/// Keeps this thread in IEEE 754's default mode until it is dropped.
#[must_use]
pub struct DefaultMode(u64, PhantomData<*const ()>);

impl DefaultMode {
    /// Enters the mode.
    #[inline]
    pub fn enter() -> Self {
        let before = register::read();
        if before != register::DEFAULT {
            register::write(register::DEFAULT);
        }
        Self(before, PhantomData)
    }
}

impl Drop for DefaultMode {
    #[inline]
    fn drop(&mut self) {
        if self.0 != register::DEFAULT {
            register::write(self.0);
        }
    }
}

/// MXCSR, without its six status flags.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub const DEFAULT: u64 = 0x1f80;

    #[inline]
    pub fn read() -> u64 {
        let mut word = 0_u32;
        // SAFETY: it writes four bytes, to `word`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags)) };
        u64::from(word & !0x3f)
    }

    pub fn write(mode: u64) {
        let word = mode as u32;
        // SAFETY: the mode is the one that compiled code assumes, or else the one that it found.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub const DEFAULT: u64 = 0;

    #[inline]
    pub fn read() -> u64 {
        let mode;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nomem, nostack, preserves_flags)) };
        mode
    }

    pub fn write(mode: u64) {
        // SAFETY: the mode is the one that compiled code assumes, or else the one that it found.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

/// On other processors the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const DEFAULT: u64 = 0;

    pub fn read() -> u64 {
        DEFAULT
    }

    pub fn write(_: u64) {}
}
