//! Finds a guest's kernel and modules in an unpacked or installed kernel package.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::io::Explain;

/// What the guest loads. `crc32_generic` is rxe's ICRC, which it asks for by name at run time; the last
/// two let a switch run in the guest.
const MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_net",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "crc32_generic",
    "rdma_rxe",
    "veth",
    "bridge",
];

/// A kernel image, with the modules to load into it, each after those that it needs.
#[derive(Debug)]
pub(super) struct Kernel {
    pub image: PathBuf,
    pub modules: Vec<Vec<u8>>,
}

impl Kernel {
    /// Looks in `root` for a `boot/vmlinuz-VERSION` whose `lib/modules/VERSION` has Soft-RoCE.
    pub fn find(root: &Path) -> io::Result<Self> {
        let boot = fs::read_dir(root.join("boot"))
            .into_iter()
            .flatten()
            .flatten();
        let mut images: Vec<_> = boot.map(|entry| entry.path()).collect();
        images.sort();
        for image in images.into_iter().rev() {
            let name = image.file_name().and_then(OsStr::to_str);
            let Some(version) = name.and_then(|name| name.strip_prefix("vmlinuz-")) else {
                continue;
            };
            let mut files = HashMap::new();
            for folder in ["lib/modules", "usr/lib/modules"] {
                index_modules(&root.join(folder).join(version), &mut files);
            }
            if files.contains_key("rdma_rxe") {
                fs::File::open(&image).explain(format_args!("cannot read {image:?}"))?;
                let mut kernel = Self {
                    image,
                    modules: Vec::new(),
                };
                for name in MODULES {
                    kernel.add_module(name, &mut files)?;
                }
                return Ok(kernel);
            }
        }
        let text = format!(
            "{root:?} has no boot/vmlinuz-* with an uncompressed rdma_rxe.ko under lib/modules: unpack \
             Debian 12's linux-image-6.1.0-*-amd64 with `dpkg-deb -x PACKAGE DIR`, and pass --kernel DIR"
        );
        Err(io::Error::new(io::ErrorKind::NotFound, text))
    }

    /// An unpacked package has no `modules.dep`, so this reads each module's own list.
    fn add_module(&mut self, name: &str, files: &mut HashMap<String, PathBuf>) -> io::Result<()> {
        // A module with no file is built in, or has been added.
        let Some(file) = files.remove(&name.replace('-', "_")) else {
            return Ok(());
        };
        let module = fs::read(&file).explain(format_args!("cannot read {file:?}"))?;
        let mut strings = module.split(|&byte| byte == 0);
        let needs = strings.find_map(|text| text.strip_prefix(b"depends="));
        for need in String::from_utf8_lossy(needs.unwrap_or_default()).split(',') {
            self.add_module(need, files)?;
        }
        self.modules.push(module);
        Ok(())
    }
}

fn index_modules(folder: &Path, files: &mut HashMap<String, PathBuf>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            index_modules(&entry.path(), files);
        } else if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".ko") {
            files.insert(name.replace('-', "_"), entry.path());
        }
    }
}
