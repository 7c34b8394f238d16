//! The user's API filters, which narrow every listing.

use std::str::FromStr;

use serde_json::{Value, json};

#[derive(Debug, thiserror::Error)]
#[error(r#"expected a JSON list of filters, such as [["collections.name", "like", "a%"]]: {0}"#)]
pub struct InvalidFilters(String);

/// Each is an attribute, an operator and an operand.
#[derive(Clone, Debug, Default)]
pub struct Filters(Vec<(String, String, Value)>);

impl FromStr for Filters {
    type Err = InvalidFilters;

    fn from_str(text: &str) -> Result<Self, InvalidFilters> {
        let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        let filters = parsed.map(Self).map_err(|error| InvalidFilters(error.to_string()))?;
        // Arvados answers these with a 500, which looks like an outage.
        match filters.0.iter().find(|(_, _, operand)| operand.is_object()) {
            Some((name, ..)) => Err(InvalidFilters(format!("{name:?} is compared with an object"))),
            None => Ok(filters),
        }
    }
}

const TABLES: [&str; 6] =
    ["collections", "container_requests", "groups", "links", "users", "workflows"];

/// `properties.color` names no table.
fn split(attribute: &str) -> (Option<&str>, &str) {
    match attribute.split_once('.') {
        Some((table, rest)) if TABLES.contains(&table) => (Some(table), rest),
        _ => (None, attribute),
    }
}

impl Filters {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those that apply to a list of `table`.
    pub(super) fn for_list(&self, table: &str) -> Vec<Value> {
        self.applying(table, "")
    }

    /// Those that apply to `table` in a project's contents, where each has to name it.
    pub(super) fn for_contents(&self, table: &str) -> Vec<Value> {
        self.applying(table, &format!("{table}."))
    }

    fn applying(&self, table: &str, prefix: &str) -> Vec<Value> {
        let spell = |(attribute, operator, operand): &(String, String, Value)| {
            let (limited_to, attribute) = split(attribute);
            let applies = limited_to.is_none_or(|only| only == table);
            applies.then(|| json!([format!("{prefix}{attribute}"), operator, operand]))
        };
        self.0.iter().filter_map(spell).collect()
    }
}
