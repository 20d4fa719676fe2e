//! Peak memory as text.

/// The sum of candle's peak, which is unknown on a CPU, and of what lies outside its pool.
pub fn describe(candle_bytes: Option<usize>, other_bytes: usize) -> String {
    let mebibytes = |bytes| format!("{:.1} MiB", (bytes + other_bytes) as f64 / f64::from(1 << 20));
    candle_bytes.map_or("unknown".into(), mebibytes)
}
