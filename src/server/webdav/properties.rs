//! The properties that clients set, kept in one extended attribute of their file or directory.

use std::sync::Arc;

use dav_server::fs::DavProp;

use crate::manifest::Meta;

const ATTRIBUTE: &str = "user.webdav";

/// The namespace, the name, and the whole element as XML.
type Stored = (Option<String>, String, String);

fn stored(meta: &Meta) -> Vec<Stored> {
    let value = meta.xattrs.as_ref().and_then(|xattrs| xattrs.get(ATTRIBUTE));
    value.and_then(|value| serde_json::from_slice(value).ok()).unwrap_or_default()
}

pub fn list(meta: &Meta) -> impl Iterator<Item = DavProp> + use<> {
    let property = |(namespace, name, xml): Stored| DavProp {
        name,
        prefix: None,
        namespace,
        xml: Some(xml.into()),
    };
    stored(meta).into_iter().map(property)
}

/// The patch to `meta` that sets or removes each property in turn.
pub fn patch(meta: &Meta, changes: &[(bool, DavProp)]) -> Meta {
    let mut properties = stored(meta);
    for (is_set, DavProp { namespace, name, xml, .. }) in changes {
        properties.retain(|old| (&old.0, &old.1) != (namespace, name));
        if let Some(xml) = xml.as_ref().filter(|_| *is_set) {
            properties.push((namespace.clone(), name.clone(), String::from_utf8_lossy(xml).into()));
        }
    }
    let mut xattrs = meta.xattrs.as_deref().cloned().unwrap_or_default();
    if properties.is_empty() {
        xattrs.remove(ATTRIBUTE);
    } else {
        xattrs.insert(ATTRIBUTE.into(), serde_json::json!(properties).to_string().into());
    }
    Meta { xattrs: Some(Arc::new(xattrs)), ..Meta::default() }
}
