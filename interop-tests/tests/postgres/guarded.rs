//! A tokio-postgres pool and its guard, through deadpool-postgres.

use std::env;

use deadpool_postgres::{Manager, Object, Pool};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_postgres::{Config, NoTls, config::SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;
use tower_deadline::{
    postgres::Error,
    tokio_postgres::{Guard, protect_commit},
};

use crate::database::INSERT;

pub struct GuardedPool {
    pub pool: Pool,
    pub guard: Guard<Object>,
}

impl GuardedPool {
    pub fn new(config: &Config, size: u32, has_tls: bool) -> Self {
        let mut config = config.clone();
        let (guard, manager) = if has_tls {
            config.ssl_mode(SslMode::Require);
            let guard = Guard::<Object>::new(&config, build_tls(), |client| client);
            (guard, Manager::new(config, build_tls()))
        } else {
            (Guard::<Object>::new(&config, NoTls, |client| client), Manager::new(config, NoTls))
        };
        Self { pool: Pool::builder(manager).max_size(size as usize).build().unwrap(), guard }
    }

    /// Reports errors in the sqlx adapter's type, so that one test serves both.
    pub async fn execute(&self, sql: &str) -> Result<(), Error> {
        let client = self.guard.acquire(|| self.pool.get()).await?.map_err(convert_error)?;
        let result = self.guard.run(client, async |client| client.batch_execute(sql).await).await?;
        result.map_err(convert_error)
    }
}

pub async fn insert_with_protected_commit(
    client: &mut Object,
) -> Result<(), tokio_postgres::Error> {
    let tx = client.transaction().await?;
    tx.batch_execute(INSERT).await?;
    protect_commit();
    tx.commit().await
}

fn convert_error(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Sqlx(sqlx::Error::AnyDriverError(error.into()))
}

#[expect(deprecated, reason = "sqlx already builds the ring provider")]
fn build_tls() -> MakeRustlsConnect {
    let path = env::var("POSTGRES_CERTIFICATE").expect("interop-tests/postgres sets it");
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(path).unwrap()).unwrap();
    MakeRustlsConnect::new(
        ClientConfig::builder().with_root_certificates(roots).with_no_client_auth(),
    )
}
