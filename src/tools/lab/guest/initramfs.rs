//! Writes the archive that a guest boots from: cpio's "newc" format, with plain files only.

use std::io::{self, Write};

/// Writes `files`, each a name and its contents, as executables in the root folder.
pub(super) fn write(mut archive: impl Write, files: &[(String, &[u8])]) -> io::Result<()> {
    const EXECUTABLE_FILE: usize = 0o100_755;
    let trailer = ("TRAILER!!!".to_owned(), &[][..]);
    for (inode, (name, contents)) in files.iter().chain([&trailer]).enumerate() {
        // Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
        let fields = [
            inode,
            EXECUTABLE_FILE,
            0,
            0,
            1,
            0,
            contents.len(),
            0,
            0,
            0,
            0,
            name.len() + 1,
            0,
        ];
        let fields = fields.map(|field| format!("{field:08x}")).concat();
        for part in [format!("070701{fields}{name}\0").as_bytes(), contents] {
            archive.write_all(part)?;
            archive.write_all(&[0; 3][..part.len().next_multiple_of(4) - part.len()])?;
        }
    }
    Ok(())
}
