//! A folder of schedules for MSCCL_ALGO_DIR.

use super::{note, to_file};
use crate::failure::{Failure, Outcome};
use msccl::SynthesisedFile;
use std::path::Path;

/// Warns of other sources there whose names start with `stem`.
pub fn to_folder(folder: &Path, files: &[SynthesisedFile], stem: &str) -> Outcome {
    let unusable = |cause| Failure::Usage(format!("cannot write `{}`: {cause}", folder.display()));
    std::fs::create_dir_all(folder).map_err(unusable)?;
    for file in files {
        to_file(&folder.join(&file.name), |out| out.write_all(file.text.as_bytes()))?;
    }
    // A person may have edited what an earlier run left, so it is not deleted.
    for entry in folder.read_dir().map_err(unusable)?.flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        if name.starts_with(stem)
            && name.ends_with(".msccl")
            && files.iter().all(|it| it.name != name)
        {
            let path = path.display();
            note(format_args!(
                "warning: `{path}` is from an earlier run, and may take calls from the new files"
            ));
        }
    }
    Ok(())
}
