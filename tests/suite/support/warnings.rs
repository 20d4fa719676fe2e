//! What the library logs.

/// The warnings that `work` gives on this thread.
pub fn warnings(work: impl FnOnce()) -> Vec<String> {
    testing_logger::setup();
    work();
    let messages = std::cell::RefCell::default();
    testing_logger::validate(|logs| {
        messages.replace(logs.iter().map(|log| log.body.clone()).collect());
    });
    messages.into_inner()
}

#[track_caller]
pub fn assert_warns_once(words: &[&str], work: impl FnOnce()) {
    let found = warnings(work);
    assert!(found.len() == 1 && words.iter().all(|word| found[0].contains(word)), "{found:?}");
}
