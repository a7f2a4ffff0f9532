//! Generates the services with protox, so that nobody needs protoc.

use std::{env, error::Error, fs, path::Path};

use prost::Message;

const FILES: [&str; 2] = ["probe.proto", "shop.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    for file in FILES {
        println!("cargo::rerun-if-changed={file}");
    }
    let descriptors = protox::compile(FILES, ["."])?;
    let encoded = Path::new(&env::var("OUT_DIR")?).join("descriptors.bin");
    fs::write(encoded, descriptors.encode_to_vec())?;
    tonic_prost_build::configure().compile_fds(descriptors)?;
    Ok(())
}
