//! Gives freed memory back to the system.

/// Returns the heap's free pages. Once glibc has unmapped one large block, it serves others of up to
/// that size from its heap, which keeps them when they are freed: mallopt(3), `M_MMAP_THRESHOLD`.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
