//! Cuts the compiler's output into modules that load separately, and adds the launch bounds.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use fusedstep_kernels::kernel::Entry;

/// Later than the compiler asks for, to allow cache hints. Drivers read it from CUDA 11.4 on.
const VERSION: &str = "7.4";
const HEADER_DIRECTIVES: [&str; 3] = [".target", ".address_size", ".extern .shared"];

/// Each module's name and text.
pub fn modules(assembly: &str, entries: &[&Entry]) -> Result<BTreeMap<&'static str, String>> {
    let mut header = String::from("// Generated from kernels-gpu by `cargo xtask build-ptx`.\n");
    writeln!(header, ".version {VERSION}")?;
    for line in assembly.lines().map(str::trim) {
        if HEADER_DIRECTIVES.iter().any(|directive| line.starts_with(directive)) {
            writeln!(header, "{line}")?;
        }
    }
    let mut modules = BTreeMap::new();
    for entry in entries {
        let text = kernel(assembly, entry).with_context(|| format!("kernel `{}`", entry.name))?;
        modules.entry(entry.module).or_insert_with(|| header.clone()).push_str(&text);
    }
    Ok(modules)
}

fn kernel(assembly: &str, entry: &Entry) -> Result<String> {
    let opening = format!(".visible .entry {}(", entry.name);
    let (_, rest) = assembly.split_once(&opening).context("it is not in the PTX")?;
    let (parameters, rest) = rest.split_once(")\n").context("its parameters do not end")?;
    let (body, _) = rest.split_once("\n}").context("its body does not end")?;

    let mut text = format!("\n{opening}{parameters})\n");
    writeln!(text, ".maxntid {}\n.minnctapersm {}", entry.bounds.threads, entry.bounds.min_blocks)?;
    check_upper_halves(body)?;
    for line in body.lines() {
        let code = line.split("//").next().unwrap_or_default().trim_end();
        let has = |word| code.split([' ', '\t', ';', '.']).any(|token| token == word);
        ensure!(
            !has("trap"),
            "a panic path survives; remove the check or prove it to the compiler"
        );
        ensure!(!has("call"), "a call survives, perhaps to a panic; everything must inline");
        ensure!(!has("bar"), "`bar` hangs if the optimiser copies it into a branch; use `barrier`");
        if !code.is_empty() {
            writeln!(text, "{}", without_function_number(code))?;
        }
    }
    Ok(text + "}\n")
}

/// ptxas 13.0 can miscompile the upper half of a 64-bit product that is taken by unpacking.
fn check_upper_halves(body: &str) -> Result<()> {
    let mut products = Vec::new();
    for line in body.lines() {
        let mut registers =
            line.split([' ', '\t', ',', ';', '}']).filter(|word| word.starts_with("%rd"));
        if line.contains("mul.lo.s64") || line.contains("mul.wide") {
            products.extend(registers.next());
        } else if line.contains("mov.b64 {tmp,") {
            let of_product = registers.any(|register| products.contains(&register));
            ensure!(!of_product, "ptxas miscompiles a product's upper half; use `math::mul_hi`");
        }
    }
    Ok(())
}

/// Labels carry their function's position in the output, which would make one new kernel change
/// every module.
fn without_function_number(code: &str) -> String {
    match code.split_once("$L__BB") {
        Some((before, after)) => {
            format!("{before}$L{}", after.trim_start_matches(char::is_numeric))
        }
        None => code.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use fusedstep_kernels::list;

    use super::*;

    fn split(body: &str) -> Result<String> {
        let assembly = format!(
            ".version 7.0\n.target sm_80\n.visible .entry norm_combine(\n)\n{{\n{body}\n}}\n"
        );
        Ok(modules(&assembly, &[&list::norm::combine.entry])?.remove("norm").unwrap())
    }

    #[test]
    fn a_module_gets_the_header_and_launch_bounds() {
        let text = split("\tbra $L__BB12_3; // why").unwrap();
        assert!(text.contains(".version 7.4\n.target sm_80\n"));
        assert!(text.ends_with(")\n.maxntid 1024\n.minnctapersm 1\n{\n\tbra $L_3;\n}\n"), "{text}");
    }

    #[test]
    fn panics_calls_and_known_miscompilations_are_refused() {
        assert!(format!("{:#}", split("\ttrap;").unwrap_err()).contains("panic path"));
        assert!(format!("{:#}", split("\tcall.uni f, ();").unwrap_err()).contains("call survives"));
        assert!(format!("{:#}", split("\tbar.sync 0;").unwrap_err()).contains("hangs"));
        let upper_half =
            "mul.lo.s64 %rd3, %rd1, %rd2;\n{ .reg .b32 tmp; mov.b64 {tmp, %r1}, %rd3; }";
        assert!(format!("{:#}", split(upper_half).unwrap_err()).contains("mul_hi"));
    }
}
