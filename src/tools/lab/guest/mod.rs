//! Ranks in QEMU guests with a Soft-RoCE (rxe) device, which does not work in a network namespace.
//!
//! A guest needs no disk image: it sees the host's files, and so runs the host's programs.

mod initramfs;
mod kernel;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::MemfdFlags;

use super::processes::Verdict;
use super::{Host, Rack, find_program, shell_word};
use crate::io::{Explain, cable, spawn};
use crate::protocol::wire::Mac;
use kernel::Kernel;

/// Everything that booting a guest takes.
#[derive(Debug)]
pub struct Machine {
    qemu: PathBuf,
    busybox: Vec<u8>,
    kernel: Kernel,
}

impl Machine {
    /// Finds QEMU, BusyBox and, under `kernel_root`, a kernel with Soft-RoCE.
    pub fn find(kernel_root: &Path) -> io::Result<Self> {
        if std::env::consts::ARCH != "x86_64" {
            return Err(io::Error::other("guests need an x86-64 host"));
        }
        let qemu = find_program("qemu-system-x86_64", "qemu-system-x86")?;
        find_program("rdma", "iproute2")?;
        let busybox = fs::read(find_program("busybox", "busybox-static")?)?;
        // A dynamic program names its loader just after its headers.
        if busybox.windows(4).take(4096).any(|text| text == b"/ld-") {
            let text =
                "guests need a static busybox (on Debian and Ubuntu: apt install busybox-static)";
            return Err(io::Error::other(text));
        }
        let kernel = Kernel::find(kernel_root)?;
        Ok(Self {
            qemu,
            busybox,
            kernel,
        })
    }

    /// Gives the command that runs `rank` in a guest on `host`, which came from [`Rack::add_guest_host`],
    /// and the way to the rank's exit status. Start the command in the host's namespace.
    pub fn boot(&self, host: &Host, rank: &Command) -> io::Result<(Command, Verdict)> {
        let script = script(rank)?;
        let mut files = vec![
            ("init".to_owned(), &include_bytes!("init.sh")[..]),
            ("busybox".to_owned(), &self.busybox),
            ("command".to_owned(), &script),
        ];
        let modules = self.kernel.modules.iter().enumerate();
        files.extend(modules.map(|(order, module)| (format!("{order:03}.ko"), &module[..])));
        let (archive, console, status) = (scratch_file()?, scratch_file()?, scratch_file()?);
        initramfs::write(&archive, &files)?;

        let eth0 = host.interface();
        let mac = Mac(eth0.mac);
        let mut qemu = Command::new(&self.qemu);
        let cable = spawn::inherit(&mut qemu, host.namespace().run(|| cable::plug(eth0))?)?;
        let archive = spawn::inherit(&mut qemu, &archive)?;
        let console_number = spawn::inherit(&mut qemu, &console)?;
        let status_number = spawn::inherit(&mut qemu, &status)?;
        let boot_line = format!(
            "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests ADDRESS={}/{} MTU={}",
            host.ip(),
            Rack::PREFIX,
            eth0.mtu
        );
        qemu.args([
            "-nodefaults",
            "-no-reboot",
            "-display",
            "none",
            "-m",
            "1G",
            "-cpu",
            "max",
        ])
        .args(["-accel", "tcg"])
        .arg("-kernel")
        .arg(&self.kernel.image)
        .args([
            "-initrd",
            &format!("/proc/self/fd/{archive}"),
            "-append",
            &boot_line,
        ])
        .args(["-serial", &format!("file:/proc/self/fd/{console_number}")])
        .args([
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        ])
        .args(["-netdev", &format!("socket,id=rack,fd={cable}")])
        .args([
            "-device",
            &format!("virtio-net-pci,netdev=rack,mac={mac},rx_queue_size=1024,romfile="),
        ])
        .args(["-device", "virtio-serial-pci"]);
        for (port, number) in [(1, 1), (2, 2), (3, status_number)] {
            qemu.args([
                "-chardev",
                &format!("file,id=port{port},path=/proc/self/fd/{number}"),
            ])
            .args([
                "-device",
                &format!("virtserialport,chardev=port{port},nr={port}"),
            ]);
        }
        Ok((
            qemu,
            Box::new(move |ended| verdict(ended.success(), status, console)),
        ))
    }
}

fn verdict(qemu_succeeded: bool, status: File, mut console: File) -> u8 {
    let status = io::read_to_string(status).ok();
    status
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or_else(|| {
            let mut text = Vec::new();
            if qemu_succeeded && console.read_to_end(&mut text).is_ok() {
                tracing::error!("a guest stopped before its command ended; its console follows");
                for line in String::from_utf8_lossy(&text).lines() {
                    tracing::error!("{}", line.trim_end().escape_debug());
                }
            }
            1
        })
}

/// A shell script that runs `command` as it would run here: same folder, same environment.
fn script(command: &Command) -> io::Result<Vec<u8>> {
    let folder = std::env::current_dir().explain("cannot find the current folder")?;
    let mut script = [b"cd ", &shell_word(folder.as_os_str())[..], b" || exit\n"].concat();
    let inherited: Vec<_> = std::env::vars_os().collect();
    let inherited = inherited
        .iter()
        .map(|(name, value)| (&**name, Some(&**value)));
    for (name, value) in inherited.chain(command.get_envs()) {
        let name = name.as_bytes();
        let is_shell_name = name.first().is_some_and(|first| !first.is_ascii_digit())
            && name
                .iter()
                .all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
        match value {
            _ if !is_shell_name => {}
            Some(value) => {
                script.extend([b"export ", name, b"=", &shell_word(value), b"\n"].concat())
            }
            None => script.extend([b"unset ", name, b"\n"].concat()),
        }
    }
    script.extend(b"exec");
    for word in std::iter::once(command.get_program()).chain(command.get_args()) {
        script.push(b' ');
        script.extend(shell_word(word));
    }
    Ok(script)
}

/// A file with no name, so that there is nothing to remove afterwards.
fn scratch_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("aggswitch-guest", MemfdFlags::CLOEXEC)?.into())
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    #[test]
    fn words_and_variables_reach_the_command_as_they_are() {
        let nasty = "it's \"$(false)\" `false`\n\\ *";
        let mut rank = Command::new("sh");
        rank.args(["-c", r#"printf '%s|%s|%s' "$0" "$1" "$NASTY""#, nasty, ""]);
        rank.env("NASTY", nasty).env("not a name", "");
        let script = script(&rank).unwrap();
        let output = Command::new("sh")
            .arg("-c")
            .arg(OsStr::from_bytes(&script))
            .output();
        assert_eq!(
            output.unwrap().stdout,
            format!("{nasty}||{nasty}").as_bytes()
        );
    }
}
