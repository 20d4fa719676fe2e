//! What lies behind the sealed `Algorithm` trait is private.

fn slowed<A: fusedstep::Algorithm>(settings: A) -> A {
    settings.with_lr(0.0)
}

fn main() {}
