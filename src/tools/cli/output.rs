//! Where a command's results and remarks go, and what happens when that is closed or full.

use std::fmt::Display;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::ensure;

/// Writes a line to standard error. One that cannot be written is lost, and stops nothing.
pub fn remark(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Where results go: standard output, unless the command writes a `capture` there.
///
/// It is an error if the capture would overwrite one of the `inputs`, each given with its role.
pub fn results(
    capture: Option<&Path>,
    inputs: &[(Option<&Path>, &str)],
) -> anyhow::Result<Box<dyn Write + Send>> {
    let identity = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
    let written = capture.and_then(|path| identity(path.metadata()));
    let is_written = |file| written.is_some() && identity(file) == written;
    for (path, role) in inputs
        .iter()
        .filter_map(|&(path, role)| Some((path?, role)))
    {
        ensure!(
            !is_written(path.metadata()),
            "the output {:?} would overwrite the {role}",
            capture.unwrap_or(path)
        );
    }
    let is_null = is_written(Path::new("/dev/null").metadata());
    let is_taken = |stream: &dyn AsFd| {
        let file = stream.as_fd().try_clone_to_owned().map(File::from);
        !is_null && is_written(file.and_then(|file| file.metadata()))
    };
    ensure!(
        !is_taken(&io::stderr()),
        "the output {:?} is standard error too, whose text would corrupt it",
        capture.unwrap_or(Path::new(""))
    );
    Ok(match is_taken(&io::stdout()) {
        true => Box::new(io::stderr()),
        false => Box::new(io::stdout()),
    })
}
