//! Writes the generated files again, when a feature asks: see `make header` and `make bindings`.
//!
//! They are committed, so an ordinary build does nothing here, and needs no clang and no headers.

fn main() {
    // With no such line, cargo would run this again after a change to any file.
    println!("cargo::rerun-if-changed=build.rs");

    #[cfg(feature = "generate-header")]
    write("include/ringbell.h", &header());
    #[cfg(feature = "generate-bindings")]
    write("src/verbs/bindings.rs", &bindings());
}

/// Replaces the committed `file`, or writes to the directory that `RINGBELL_GENERATE_INTO` names.
#[cfg(any(feature = "generate-header", feature = "generate-bindings"))]
fn write(file: &str, text: &str) {
    use std::path::Path;

    // A file that does not exist always counts as changed, so no check is answered from the cache.
    println!("cargo::rerun-if-changed=always");
    let file = Path::new(file);
    let path = match std::env::var_os("RINGBELL_GENERATE_INTO") {
        Some(directory) => Path::new(&directory).join(file.file_name().expect("it names a file")),
        None => file.to_owned(),
    };
    // Writing the same text would make every target directory build the crate again.
    if !std::fs::read_to_string(&path).is_ok_and(|old| old == text) {
        std::fs::write(&path, text)
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }
}

/// A module under src/capi stays out of the header if its `mod` line has `/// cbindgen:ignore`.
#[cfg(feature = "generate-header")]
fn header() -> String {
    let config = cbindgen::Config::from_file("packaging/cbindgen.toml")
        .unwrap_or_else(|error| panic!("{error}"));
    let header = cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/capi/mod.rs")
        .generate()
        .unwrap_or_else(|error| panic!("cbindgen cannot read src/capi: {error}"));
    let mut text = Vec::new();
    header.write(&mut text);
    String::from_utf8(text).expect("cbindgen writes UTF-8")
}

/// The calls that `Api` loads. It needs them all, so the oldest rdma-core must have each.
#[cfg(feature = "generate-bindings")]
const FUNCTIONS: &[&str] = &[
    "ibv_(get_device_list|free_device_list|open_device|close_device|query_device|query_port)",
    "ibv_(query_pkey|query_ece|set_ece|wc_status_str)|_ibv_query_gid_ex",
    "ibv_(alloc_pd|dealloc_pd|reg_mr|reg_mr_iova2|dereg_mr)",
    "ibv_(init_ah_from_wc|create_ah|destroy_ah)",
    "ibv_(create|resize|destroy)_cq",
    "ibv_(create|query|modify|destroy)_(qp|srq)|ibv_qp_to_qp_ex",
    "ibv_((create|destroy)_comp_channel|get_cq_event|ack_cq_events|(get|ack)_async_event)",
];

/// The calls that `Mlx5` loads, apart, since a machine with another device may lack libmlx5.
#[cfg(feature = "generate-bindings")]
const MLX5_FUNCTIONS: &str = "mlx5dv_(is_supported|query_device|init_obj|get_clock_info|\
    devx_general_cmd|create_(cq|qp|wq))";

/// The calls that `Cm` loads from librdmacm, at its first use.
#[cfg(feature = "generate-bindings")]
const CM_FUNCTIONS: &str = "rdma_((create|destroy)_(event_channel|id)|migrate_id|(get|ack)_cm_event|\
    set_option|bind_addr|listen|resolve_(addr|route)|init_qp_attr|connect|accept|reject|establish|\
    disconnect)";

/// What the prototypes of `Api` do not reach: other tables' types, and flags, which C passes as
/// integers.
#[cfg(feature = "generate-bindings")]
const TYPES: &[&str] = &[
    "verbs_context|ibv_qp_ex|ibv_srq_type|ibv_gid_type|mlx5dv_(obj|obj_type|clock_info|context)",
    "ibv_(access|send|wc|rereg_mr|device_cap|qp_create_send_ops|create_cq_(wc|attr))_flags",
    "ibv_(qp|cq|srq|wq|xrcd|parent_domain)_init_attr_mask",
    "ibv_((qp|srq|wq)_attr|values)_mask",
    "ibv_flow_(spec_eth|attr|flags)|ibv_rx_hash_function_flags|ibv_raw_packet_caps",
    "ib_uverbs_query_port_flags",
    "mlx5dv_(context_flags|context_comp_mask|qp_create_flags)",
    "mlx5dv_((qp|cq)_init_attr(_mask)?|wq_init_attr.*)",
    "rdma_cm_id",
];

/// A table `name` of the `functions` of a library, which is loaded at run time.
#[cfg(feature = "generate-bindings")]
fn table_of(name: &str, functions: &str) -> bindgen::Builder {
    const HEADERS: &str = "#include <infiniband/mlx5dv.h>\n#include <rdma/rdma_cma.h>";
    let oldest_rust = env!("CARGO_PKG_RUST_VERSION").parse();
    bindgen::builder()
        .header_contents("verbs.h", HEADERS)
        .rust_target(oldest_rust.expect("rust-version is a version"))
        .rust_edition(bindgen::RustEdition::Edition2024)
        .use_core()
        .layout_tests(false)
        .generate_comments(false)
        .derive_default(true)
        .derive_debug(false)
        .prepend_enum_name(false)
        .wrap_unsafe_ops(true)
        .dynamic_library_name(name)
        .dynamic_link_require_all(true)
        .allowlist_function(functions)
}

#[cfg(feature = "generate-bindings")]
fn generate(builder: bindgen::Builder) -> String {
    (builder.generate())
        .unwrap_or_else(|error| panic!("bindgen cannot read rdma-core's headers: {error}"))
        .to_string()
}

#[cfg(feature = "generate-bindings")]
fn bindings() -> String {
    let verbs = table_of("Api", &FUNCTIONS.join("|"))
        .allowlist_type(TYPES.join("|"))
        .allowlist_item("IBV_LINK_LAYER_.*")
        // The pthread types come from libc, because their sizes differ between CPUs.
        .blocklist_type("pthread_.*|__pthread.*|__atomic_wide.*")
        .raw_line("use libc::{pthread_cond_t, pthread_mutex_t};");
    let only_calls = |name, functions| {
        let table = table_of(name, functions).allowlist_recursively(false);
        generate(table.disable_header_comment())
    };
    generate(verbs) + &only_calls("Mlx5", MLX5_FUNCTIONS) + &only_calls("Cm", CM_FUNCTIONS)
}
