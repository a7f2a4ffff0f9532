//! Generates the services with protox, so that nobody needs protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let files = ["search.proto", "shop.proto"];
    for file in files {
        println!("cargo::rerun-if-changed={file}");
    }
    Ok(tonic_prost_build::configure().compile_fds(protox::compile(files, ["."])?)?)
}
