//! Cuts the compiler's output into modules that load separately, and adds the launch bounds.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use fusedstep_kernels::kernel::{Entry, Target};

const OPENING: &str = ".visible .entry ";

/// A module's header, in place of the compiler's, which always says sm_80. The compiler passes
/// `asm!` through unread, so one build serves both targets.
fn header(target: Target) -> String {
    // PTX 7.4, which has cache hints, needs a driver for CUDA 11.4, and PTX 8.0 one for CUDA 12.0.
    // Hopper's swizzle pattern repeats every 1,024 bytes, so its shared memory is aligned to that.
    let (version, architecture, alignment) = match target {
        Target::Portable => ("7.4", "sm_80", 16),
        Target::Hopper => ("8.0", "sm_90a", 1024),
    };
    format!(
        "// Generated from kernels-gpu by `cargo xtask build-ptx`.\n.version {version}\n\
         .target {architecture}\n.address_size 64\n.extern .shared .align {alignment} .b8 smem[];\n"
    )
}

/// Each module's name and text.
pub fn modules(assembly: &str, entries: &[&Entry]) -> Result<BTreeMap<&'static str, String>> {
    let after_name: BTreeMap<_, _> =
        assembly.split(OPENING).skip(1).filter_map(|kernel| kernel.split_once('(')).collect();
    let mut modules = BTreeMap::new();
    for entry in entries {
        let rest = after_name.get(entry.name).context("it is not in the PTX");
        let text = rest.and_then(|rest| kernel(rest, entry));
        let text = text.with_context(|| format!("kernel `{}`", entry.name))?;
        modules.entry(entry.module).or_insert_with(|| header(entry.bounds.target)).push_str(&text);
    }
    Ok(modules)
}

/// A kernel's text in its module. `rest` starts with its parameters.
fn kernel(rest: &str, entry: &Entry) -> Result<String> {
    let (parameters, rest) = rest.split_once(")\n").context("its parameters do not end")?;
    let (body, _) = rest.split_once("\n}").context("its body does not end")?;

    let parameters = match entry.bounds.target {
        Target::Portable => parameters.to_owned(),
        // The argument starts with TMA's tensor maps, which need 64-byte alignment.
        Target::Hopper => parameters.replace(".align 8 ", ".align 64 "),
    };
    let mut text = format!("\n{OPENING}{}({parameters})\n", entry.name);
    writeln!(text, ".maxntid {}\n.minnctapersm {}", entry.bounds.threads, entry.bounds.min_blocks)?;
    if entry.bounds.cluster != 1 {
        writeln!(text, ".reqnctapercluster {}", entry.bounds.cluster)?;
    }
    check_upper_halves(body)?;
    // The emulator runs launches in turn, so no test there would miss the wait.
    ensure!(
        entry.bounds.target != Target::Hopper || body.contains("griddepcontrol.wait"),
        "it may start before the kernel ahead of it ends; call `dependent_launch::wait_for_earlier`"
    );
    let argument = format!("{}_param_0", entry.name);
    for line in body.lines() {
        let code = line.split("//").next().unwrap_or_default().trim_end();
        let has = |word| {
            code.contains(word) && code.split([' ', '\t', ';', '.']).any(|token| token == word)
        };
        ensure!(
            !has("trap"),
            "a panic path survives; remove the check or prove it to the compiler"
        );
        ensure!(!has("call"), "a call survives, perhaps to a panic; everything must inline");
        ensure!(
            !has("bar") || has("warp"),
            "`bar` hangs if the optimiser copies it into a branch; use `barrier`"
        );
        if !code.is_empty() {
            let code = without_function_number(code).replace("kernel_argument", &argument);
            writeln!(text, "{}", without_spare_blanks(&code))?;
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

/// Removes the whitespace that PTX does not need, which is a tenth of the text.
fn without_spare_blanks(code: &str) -> String {
    code.split_whitespace().collect::<Vec<_>>().join(" ").replace(", ", ",")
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
        assert!(text.ends_with(")\n.maxntid 1024\n.minnctapersm 1\n{\nbra $L_3;\n}\n"), "{text}");
    }

    #[test]
    fn a_hopper_kernel_must_wait_for_the_one_before() {
        let text =
            |body| kernel(&format!(")\n{{\n{body}\n}}"), &list::hopper_operand::copy_tf32.entry);
        assert!(text("griddepcontrol.wait;").is_ok());
        assert!(text("ret;").unwrap_err().to_string().contains("wait_for_earlier"));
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
