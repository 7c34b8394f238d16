//! The token service.

use axum::Router;

use super::Server;

pub(super) fn routes(_: &Server) -> Router<Server> {
    Router::new()
}
