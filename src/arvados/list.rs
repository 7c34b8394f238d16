//! Reading a list to its end, page by page.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Api, Error};

/// The most that a cluster gives by default.
pub const PAGE_SIZE: usize = 1000;

pub struct List<T> {
    pub items: Vec<T>,
    /// The records that the parameter `include` asked for, once for each page that refers to them.
    pub included: Vec<T>,
}

#[derive(Deserialize)]
struct Page {
    items: Vec<Value>,
    included: Option<Vec<Value>>,
}

impl Api {
    /// Every item, in the order of the attribute `key`. No two items may have the same key, and a
    /// `select` among the `params` must name it.
    pub async fn list_all<T: DeserializeOwned>(
        &self,
        path: &str,
        key: &str,
        mut params: Value,
    ) -> Result<List<T>, Error> {
        params["order"] = json!([key]);
        params["count"] = json!("none");
        params["limit"] = json!(PAGE_SIZE);
        let filters = params["filters"].as_array().cloned().unwrap_or_default();
        let parse = |records: Vec<Value>| {
            Vec::<T>::deserialize(Value::Array(records))
                .map_err(|error| self.endpoint.bad_reply(&error.to_string()))
        };
        let (mut list, mut after) = (List { items: Vec::new(), included: Vec::new() }, Value::Null);
        loop {
            // The cluster's limits may cut a page short, so only an empty one is the end.
            let page: Page = self.get(path, params.clone()).await?;
            let Some(last) = page.items.last() else { return Ok(list) };
            if last[key] == after {
                return Err(self.endpoint.bad_reply("its pages do not move on"));
            }
            after = last[key].clone();
            params["filters"] = filters.iter().cloned().chain([json!([key, ">", after])]).collect();
            list.items.extend(parse(page.items)?);
            list.included.extend(parse(page.included.unwrap_or_default())?);
        }
    }
}
