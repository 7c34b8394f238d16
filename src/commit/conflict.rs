//! Where the losing version of a clash goes.

use std::io::SeekFrom;
use std::path::PathBuf;

use tempfile::NamedTempFile;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};

use super::Error;
use super::context::Context;
use super::replica::Replica;
use crate::blocks::{Content, Part};
use crate::manifest::{Dir, path};
use crate::private_dir;

const MAX_NAME: usize = 255;

fn conflict_name(name: &str) -> String {
    let now = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
    let suffix = format!("~{now}-{:08x}~conflict~", rand::random::<u32>());
    [&name[..name.floor_char_boundary(MAX_NAME - suffix.len())], &suffix].concat()
}

/// A new path beside `wanted`. If a parent has become a file, that parent gets the conflict name.
pub(super) fn conflict_path(tree: &Dir, wanted: &str) -> String {
    let taken =
        path::ancestors(wanted).find(|parent| tree.file(parent).is_some()).unwrap_or(wanted);
    let (parent, name) = path::split(taken);
    let rest = path::beneath(wanted, taken).unwrap_or_default();
    path::join(&path::join(parent, &conflict_name(name)), rest)
}

/// Saves the bytes of a change that the collection did not take. Returns a report that says
/// where, as an error too if they could not be saved.
pub(super) async fn save_locally(
    replica: &Replica,
    path: &str,
    content: Option<&Content>,
    cause: &Error,
) -> Result<Error, Error> {
    let context = &replica.context;
    let dir = context.options.state_dir.join("rejected").join(&replica.id);
    let saved = match content {
        Some(content) => write_file(context, dir, path::split(path).1, content).await.map(Some),
        None => Ok(None),
    };
    let report = Error::NotStored {
        collection: replica.id.clone(),
        path: path.to_owned(),
        saved: saved.clone().ok().flatten(),
        cause: cause.clone().into(),
    };
    if let Err(error) = saved {
        context.note_error(format!("cannot save {path:?} on this host: {error}"));
        return Err(report);
    }
    Ok(report)
}

async fn write_file(
    context: &Context,
    dir: PathBuf,
    name: &str,
    content: &Content,
) -> Result<PathBuf, Error> {
    const STEP: usize = 1 << 20;
    private_dir::make(&dir).map_err(Error::local(&dir))?;
    let saved = dir.join(conflict_name(name));
    let failed = Error::local(&dir);
    // A part of the file must not pass for all of it.
    let (file, temporary) = NamedTempFile::new_in(&dir).map_err(&failed)?.into_parts();
    let (mut file, reader) = (tokio::fs::File::from_std(file), context.blocks.reader());
    file.set_len(content.len()).await.map_err(&failed)?;
    for offset in (0..content.len()).step_by(STEP) {
        if let [Part::Zeros(_)] = content.slice(offset..offset + STEP as u64).parts()[..] {
            continue;
        }
        file.seek(SeekFrom::Start(offset)).await.map_err(&failed)?;
        for bytes in reader.read(content, offset, STEP).await? {
            file.write_all(&bytes).await.map_err(&failed)?;
        }
        file.flush().await.map_err(&failed)?;
    }
    file.sync_all().await.map_err(&failed)?;
    temporary.persist_noclobber(&saved).map_err(|error| failed(error.error))?;
    Ok(saved)
}
