//! The filters and the order of a list, as SQL. A client's text only ever becomes an argument.

use serde_json::Value;

use super::kinds::{Column, KINDS, Kind, Type, has_nul};
use crate::server::db::{Sql, sql};
use crate::server::{Error, Result};

const MAX_FILTERS: usize = 200;
const MAX_OPERANDS: usize = 10_000;
const MAX_PATTERN_BYTES: usize = 4096;
const NEVER: &str = "1 = 0";

/// `[attribute, operator, operand]`
#[derive(Clone, Copy)]
pub struct Filter<'a> {
    pub attribute: &'a str,
    operator: &'a str,
    operand: &'a Value,
}

pub fn parse(filters: &[Value]) -> Result<Vec<Filter<'_>>> {
    let parsed = filters.iter().map(|filter| match filter.as_array().map(Vec::as_slice) {
        Some([Value::String(attribute), Value::String(operator), operand]) if !has_nul(filter) => {
            Ok(Filter { attribute, operator, operand })
        }
        _ => Err(Error::invalid("Invalid filter: expected [attribute, operator, operand]")),
    });
    let parsed = parsed.collect::<Result<Vec<_>>>()?;
    if parsed.len() > MAX_FILTERS
        || parsed.iter().map(|f| f.operands().len()).sum::<usize>() > MAX_OPERANDS
    {
        let message =
            format!("a list takes {MAX_FILTERS} filters and {MAX_OPERANDS} operands at most");
        return Err(Error::invalid(message));
    }
    Ok(parsed)
}

/// `text` as it stands among `known`, where its life is long enough for SQL.
fn among(known: &[&'static str], text: &str) -> Option<&'static str> {
    known.iter().copied().find(|word| word.eq_ignore_ascii_case(text))
}

fn any_of(conditions: impl IntoIterator<Item = Sql>) -> Sql {
    sql!("(").append(Sql::join([sql!(NEVER)].into_iter().chain(conditions), " OR ")).push(")")
}

/// Also true of null.
fn not(condition: Sql) -> Sql {
    sql!("(").append(condition).push(") IS NOT TRUE")
}

impl<'a> Filter<'a> {
    pub fn about(self, attribute: &'a str) -> Self {
        Self { attribute, ..self }
    }

    /// The attribute without the key of a property.
    fn column_name(&self) -> &'a str {
        self.attribute.split('.').next().unwrap_or_default()
    }

    pub fn rules_out(&self, kind: &Kind) -> bool {
        (self.attribute, self.operator) == ("uuid", "is_a")
            && !self.operands().contains(&kind.label().into())
    }

    fn operands(&self) -> &'a [Value] {
        self.operand.as_array().map_or(std::slice::from_ref(self.operand), Vec::as_slice)
    }

    fn invalid(&self) -> Error {
        let Self { attribute, operator, .. } = self;
        Error::invalid(format!(
            "Invalid operator or operand in the filter {attribute:.50?} {operator:.20?}"
        ))
    }

    pub fn to_sql(self, kind: &Kind, postgres: bool) -> Result<Sql> {
        let operator = self.operator.to_ascii_lowercase();
        if let Some(positive) =
            [("!=", "="), ("not in", "in")].iter().find(|(not, _)| *not == operator)
        {
            return Filter { operator: positive.1, ..self }.to_sql(kind, postgres).map(not);
        }
        let this = Filter { operator: &operator, ..self };
        if self.attribute == "any" {
            let searched = ["uuid", "name", "description", "properties", "username", "email"];
            let columns = kind.columns().filter(|column| searched.contains(&column.name));
            let matches = columns.map(|column| this.like(sql!(column.expression)));
            return Ok(any_of(matches.collect::<Result<Vec<_>>>()?));
        }
        let column = kind.column(self.column_name())?;
        let member = |key: &str| Member { of: column.expression, key: key.to_owned(), postgres };
        match (self.attribute.split_once('.'), column.of, this.operator) {
            (Some((_, key)), Type::Json, _) => {
                let uri = key.strip_prefix('<').and_then(|key| key.strip_suffix('>'));
                this.on_member(&member(uri.unwrap_or(key)))
            }
            (Some(_), ..) => Err(self.invalid()),
            (None, Type::Json, "exists") => {
                let key = self.operand.as_str().ok_or_else(|| self.invalid())?;
                Ok(member(key).json().push(" IS NOT NULL"))
            }
            (None, Type::Json, "contains") if self.operands().len() <= MAX_FILTERS => {
                let each = self
                    .operands()
                    .iter()
                    .map(|value| contains(sql!(column.expression), value, postgres));
                Ok(Sql::join([sql!("1 = 1")].into_iter().chain(each), " AND "))
            }
            (None, ..) => this.on_column(column),
        }
    }

    fn on_column(&self, column: &Column) -> Result<Sql> {
        let expression = || sql!("(").push(column.expression).push(")");
        match (self.operator, self.operand) {
            ("=", Value::Null) => Ok(expression().push(" IS NULL")),
            // Arvados takes the text of a JSON value for the value.
            ("=", Value::String(text)) if column.of == Type::Json => {
                let value: Value = text.parse().map_err(|_| self.invalid())?;
                Ok(expression().append(sql!(" = ?", column.argument(&value)?)))
            }
            ("in", Value::Array(values)) if values.is_empty() => Ok(sql!(NEVER)),
            ("in", Value::Array(values)) => {
                let arguments = values.iter().map(|value| column.argument(value));
                let listed = expression()
                    .push(" IN ")
                    .append(Sql::tuple(arguments.collect::<Result<Vec<_>>>()?));
                let null = values.contains(&Value::Null).then(|| expression().push(" IS NULL"));
                Ok(any_of([listed].into_iter().chain(null)))
            }
            ("like" | "ilike", _) if matches!(column.of, Type::Text | Type::Json) => {
                self.like(expression())
            }
            ("is_a", _)
                if column.of == Type::Text && self.operands().iter().all(Value::is_string) =>
            {
                let kinds =
                    KINDS.iter().filter(|kind| self.operands().contains(&kind.label().into()));
                Ok(any_of(kinds.map(|kind| {
                    sql!("substr(").append(expression()).append(sql!(", 7, 5) = ?", kind.infix))
                })))
            }
            (_, operand) => {
                let comparison = self.comparison()?;
                Ok(expression().push(comparison).append(sql!(" ?", column.argument(operand)?)))
            }
        }
    }

    fn on_member(&self, member: &Member) -> Result<Sql> {
        match (self.operator, self.operand) {
            ("=", value) => Ok(member.json().append(sql!(" = ?", value.to_string()))),
            ("in", Value::Array(values)) if values.is_empty() => Ok(sql!(NEVER)),
            ("in", Value::Array(values)) => Ok(member
                .json()
                .push(" IN ")
                .append(Sql::tuple(values.iter().map(Value::to_string)))),
            ("exists", Value::Bool(true)) => Ok(member.json().push(" IS NOT NULL")),
            ("exists", Value::Bool(false)) => Ok(member.json().push(" IS NULL")),
            ("contains", value) if !value.is_array() && !value.is_object() => {
                Ok(contains(member.json(), value, member.postgres))
            }
            ("like" | "ilike", _) => self.like(member.text()),
            (_, Value::String(text)) => {
                Ok(member.text().push(self.comparison()?).append(sql!(" ?", text)))
            }
            (_, Value::Number(number)) => Ok(sql!("CASE WHEN substr(")
                .append(member.json())
                .push(", 1, 1) BETWEEN '-' AND '9' THEN CAST(")
                .append(member.json())
                .push(" AS DOUBLE PRECISION) END ")
                .push(self.comparison()?)
                .append(sql!(" CAST(? AS DOUBLE PRECISION)", number.to_string()))),
            _ => Err(self.invalid()),
        }
    }

    fn comparison(&self) -> Result<&'static str> {
        among(&["=", "<", "<=", ">", ">="], self.operator).ok_or_else(|| self.invalid())
    }

    fn like(&self, text: Sql) -> Result<Sql> {
        let is_whole = |pattern: &&str| {
            (pattern.len() - pattern.trim_end_matches('\\').len()).is_multiple_of(2)
        };
        let pattern = self.operand.as_str().filter(|pattern| pattern.len() <= MAX_PATTERN_BYTES);
        let (text, pattern) = match (self.operator, pattern.filter(is_whole)) {
            ("like", Some(pattern)) => (text, pattern.to_owned()),
            ("ilike", Some(pattern)) => {
                (sql!("lower(").append(text).push(")"), pattern.to_ascii_lowercase())
            }
            _ => return Err(self.invalid()),
        };
        Ok(text.append(sql!(" LIKE ? ESCAPE '\\'", pattern)))
    }
}

/// One key of a JSON object. Stored JSON is in one spelling, so values are equal if their texts are.
struct Member {
    of: &'static str,
    key: String,
    postgres: bool,
}

impl Member {
    fn json(&self) -> Sql {
        self.extract(" -> ?")
    }

    /// A string without its quotes.
    fn text(&self) -> Sql {
        self.extract(" ->> ?")
    }

    fn extract(&self, arrow: &'static str) -> Sql {
        if self.postgres {
            let object = sql!("(CAST(CAST(").push(self.of).push(" AS JSON)");
            object.append(sql!(arrow, &self.key)).push(" AS TEXT) COLLATE \"C\")")
        } else {
            let path = format!("$.{}", Value::from(self.key.as_str()));
            sql!("CAST(").push(self.of).append(sql!(arrow, path)).push(" AS TEXT)")
        }
    }
}

/// Whether `json` is `value`, or an array that holds it.
fn contains(json: Sql, value: &Value, postgres: bool) -> Sql {
    if postgres {
        sql!("CAST(").append(json).append(sql!(" AS JSONB) @> CAST(? AS JSONB)", value.to_string()))
    } else {
        let member =
            sql!(") WHERE typeof(key) != 'text' AND value = (? ->> '$'))", value.to_string());
        sql!("EXISTS (SELECT 1 FROM json_each(").append(json).append(member)
    }
}

/// `attribute [asc|desc]`, with nulls where PostgreSQL puts them.
pub fn order_term(term: &str) -> Result<(&str, &'static str)> {
    let mut words = term.split_whitespace();
    match (words.next(), among(&["asc", "desc"], words.next().unwrap_or("asc")), words.next()) {
        (Some(attribute), Some("asc"), None) => Ok((attribute, " ASC NULLS LAST")),
        (Some(attribute), Some(_), None) => Ok((attribute, " DESC NULLS FIRST")),
        _ => Err(Error::invalid(format!("Invalid order {term:.50?}"))),
    }
}
