//! Turning a request to create or update a collection into a checked [`Edit`].

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;

use super::Call;
use super::params::Params;
use crate::manifest::{
    self, BlockId, Digest, Dir, Locator, Problem, Repack, Update, map_locators, portable_data_hash,
};
use crate::server::blocks::MAX_INLINE_BYTES;
use crate::server::catalog::edit::{Edit, Whole};
use crate::server::catalog::kinds::{COLLECTIONS, Record};
use crate::server::catalog::limits;
use crate::server::catalog::manifests::Detail;
use crate::server::catalog::records::Attributes;
use crate::server::{Caller, Error, Result, compute};

const MAX_KEY_BYTES: usize = 128;
const MAX_INLINE_BLOCKS: usize = 256;

pub fn without_signatures(manifest: &str) -> String {
    map_locators(manifest, |out, locator| {
        let _ = write!(out, "{}", locator.with_signature(None));
    })
}

impl Call {
    pub(super) async fn save_collection(&self, uuid: Option<&str>) -> Result<Record> {
        let (mut attributes, manifest) = self.params.attributes(&COLLECTIONS)?;
        // Arvados takes null for an empty manifest, and so erases the collection.
        let manifest =
            manifest.and_then(|text| text.or_else(|| self.server.stock.then(String::new)));
        let hash = attributes.values.remove("portable_data_hash");
        let hash = hash.as_ref().and_then(|hash| hash.as_str()).filter(|hash| !hash.is_empty());
        let segments: BTreeMap<_, _> = self.params.get("replace_segments")?.unwrap_or_default();
        let mut edit = Edit {
            update: Update {
                replace_files: self.params.get("replace_files")?.unwrap_or_default(),
                ..Update::default()
            },
            repack: (!segments.is_empty()).then(|| Repack::parse(&segments)).transpose()?,
            attributes,
            expected_hash: hash.map(Into::into),
            ..Edit::default()
        };
        if !self.server.stock {
            add_extensions(&mut edit, &self.params)?;
        }
        if uuid.is_none() && edit.idempotency_key.is_some() {
            return Err(Error::bad_request("idempotency_key is for updates only"));
        }
        let (caller, stock) = (self.caller.clone(), self.server.stock);
        let size = manifest.as_ref().map_or(0, String::len);
        let edit = compute(size, move || add_manifest(edit, manifest, &caller, stock)).await??;
        self.apply(uuid, edit).await
    }

    pub(super) async fn set_collection_trashed(
        &self,
        uuid: &str,
        attributes: Attributes,
    ) -> Result<Record> {
        self.apply(Some(uuid), Edit { attributes, include_trash: true, ..Edit::default() }).await
    }

    async fn apply(&self, uuid: Option<&str>, mut edit: Edit) -> Result<Record> {
        edit.detail = self.select.detail(Detail::Manifest);
        let Self { server, caller, .. } = self;
        let outcome = match uuid {
            Some(uuid) => server.edit_collection(caller, uuid, edit).await?,
            None => server.create_collection(caller, edit).await?,
        };
        let mut record = self.select.apply(outcome.record);
        if !server.stock {
            record.insert("refused".into(), outcome.refused.into());
            record.extend(outcome.replayed.then(|| ("replayed".into(), true.into())));
            record.extend(outcome.changes.map(|changes| ("changes".into(), changes.into())));
        }
        Ok(record)
    }
}

fn add_extensions(edit: &mut Edit, params: &Params) -> Result<()> {
    edit.update.preconditions =
        params.get::<limits::Groups>("preconditions")?.unwrap_or_default().0;
    edit.update.make_directories = params.get("make_directories")?.unwrap_or_default();
    edit.update.attributes = params.get("attributes")?.unwrap_or_default();
    edit.changes_since = params.get("changes_since")?;
    edit.idempotency_key = params.text("idempotency_key")?;
    if edit.idempotency_key.as_ref().is_some_and(|key| key.len() > MAX_KEY_BYTES) {
        return Err(Error::too_large("idempotency_key", MAX_KEY_BYTES));
    }
    for encoded in params.small::<Vec<String>>("blocks")?.unwrap_or_default() {
        let bytes = BASE64_STANDARD.decode(encoded);
        let bytes = Bytes::from(bytes.map_err(|_| Error::bad_request("blocks must be in base64"))?);
        edit.blocks.push((BlockId { md5: Digest::of(&bytes), size: bytes.len() as u32 }, bytes));
        if edit.blocks.len() > MAX_INLINE_BLOCKS {
            return Err(Error::bad_request(format!("blocks has over {MAX_INLINE_BLOCKS} items")));
        }
    }
    if edit.blocks.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() > MAX_INLINE_BYTES {
        return Err(Error::too_large("the sum of blocks", MAX_INLINE_BYTES));
    }
    Ok(())
}

/// Also checks the caller's right to each block that the request names.
fn add_manifest(
    mut edit: Edit,
    text: Option<String>,
    caller: &Caller,
    stock: bool,
) -> Result<Edit> {
    let check = |locator: &Locator| {
        let id = locator.id();
        if id == BlockId::EMPTY || edit.blocks.iter().any(|(inline, _)| *inline == id) {
            return Ok(());
        }
        caller.key.verify(locator).map_err(|fault| Error::forbidden(format!("block {id} {fault}")))
    };
    edit.repack.iter().flat_map(Repack::new_blocks).try_for_each(check)?;
    let Some(text) = text else { return Ok(edit) };
    let is_whole = edit.update.is_empty();
    let tree = parse(&text, stock && !is_whole)?;
    let mut checked = Ok(());
    let mut note = |locator: &Locator| {
        if checked.is_ok() {
            checked = check(locator);
        }
    };
    if is_whole {
        let unsigned = map_locators(&text, |out, locator| {
            note(locator);
            let _ = write!(out, "{}", locator.with_signature(None));
        });
        let hash = portable_data_hash(&unsigned);
        edit.whole = Some(Whole { tree, hash, text: Arc::new(unsigned) });
    } else if !text.is_empty() {
        tree.for_each_file(&mut |file| file.extents.iter().for_each(|extent| note(&extent.block)));
        edit.supplied = Some(tree);
    }
    checked?;
    Ok(edit)
}

/// Arvados parses the manifest of a `replace_files` in its controller, where any fault is a 500.
fn parse(text: &str, as_controller: bool) -> Result<Dir> {
    limits::check_manifest(text)?;
    manifest::parse(text).map_err(|error| {
        let status = match error.problem {
            _ if as_controller => StatusCode::INTERNAL_SERVER_ERROR,
            Problem::UnusableLocator(_) => StatusCode::FORBIDDEN,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Error::Refused(status, format!("Manifest text is invalid: {error}"))
    })
}
