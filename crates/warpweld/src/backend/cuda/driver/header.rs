//! Restates the driver's declarations as C assertions, which compile only if `cuda.h` agrees with them.

use super::functions::FUNCTIONS;
use super::types::{ALIASES, CONSTANTS, STRUCTURES, Structure};

/// The C source of the assertions.
pub fn assertions() -> String {
    let mut claims = Vec::new();
    claims.extend(ALIASES.iter().map(|(name, size)| format!("sizeof({name}) == {size}")));
    claims.extend(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
    for Structure { name, size, alignment, fields } in STRUCTURES {
        claims.push(format!("sizeof({name}) == {size} && _Alignof({name}) == {alignment}"));
        for (field, offset, size) in *fields {
            let field = field.trim_start_matches("r#");
            claims.push(format!("offsetof({name}, {field}) == {offset}"));
            claims.push(format!("sizeof((({name} *)0)->{field}) == {size}"));
        }
    }
    for (name, arguments) in FUNCTIONS {
        let arguments: Vec<_> = arguments.iter().map(|argument| in_c(argument)).collect();
        let signature = format!("CUresult({})", arguments.join(", ")).replace("()", "(void)");
        claims.push(format!("__builtin_types_compatible_p(__typeof__({name}), {signature})"));
    }
    let asserted = claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    // The header redefines some names as later versions, but the library calls these very symbols.
    let unaliased = FUNCTIONS.iter().map(|(name, _)| format!("#undef {name}\n"));
    let includes = "#define __CUDA_API_VERSION_INTERNAL\n#include <stddef.h>\n#include <cuda.h>\n";
    [includes.to_owned()].into_iter().chain(unaliased).chain(asserted).collect()
}

/// Spells a Rust argument type in C.
fn in_c(rust: &str) -> String {
    for (prefix, suffix) in
        [("&mut ", "*"), ("*mut ", "*"), ("*const ", "const *"), ("&", "const *")]
    {
        if let Some(target) = rust.strip_prefix(prefix) {
            return format!("{} {suffix}", in_c(target));
        }
    }
    let plain = match rust {
        "c_void" => "void",
        "c_char" => "char",
        "c_int" => "int",
        "c_uint" => "unsigned",
        "u64" => "unsigned long long",
        "usize" => "size_t",
        "f32" => "float",
        named => named,
    };
    plain.into()
}
