//! Misuse that must not compile, each case with the compiler's exact complaint.
//!
//! After changing a case or the compiler, run this with `TRYBUILD=overwrite` and read the changes.

#[test]
fn misuse_does_not_compile() {
    let cases = trybuild::TestCases::new();
    cases.compile_fail("misuse/cases/*.rs");
    if cfg!(feature = "cuda") {
        cases.compile_fail("misuse/cudarc/*.rs");
    }
}
