//! Reads sysfs, where a file that is missing or refuses to be read just means "not known".

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// Where sysfs is mounted.
pub const ROOT: &str = "/sys";

/// The value in `folder/attribute`.
pub fn read<T: FromStr>(folder: &Path, attribute: &str) -> Option<T> {
    fs::read_to_string(folder.join(attribute))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// The entries of `folder`, by name, with `eth2` before `eth10`.
pub fn list(folder: impl AsRef<Path>) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut entries: Vec<_> = entries
        .map(|entry| (name(&entry.path()), entry.path()))
        .collect();
    entries.sort_by_cached_key(|(name, _)| {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), name.len(), name.clone())
    });
    entries
}

/// The last part of `path`.
pub fn name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}
