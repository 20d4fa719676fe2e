//! The results as text.

use std::collections::BTreeSet;

use crate::comparison::Comparison;
use crate::rows::{Results, Row, US};

const ABSENT: &str = "–";

pub fn markdown(results: &Results, comparisons: &[Comparison<'_>]) -> String {
    let mut sections = Vec::new();
    if let Some(rate) = results.copy_rate() {
        sections.push(format!("A device copy moves {:.0} GB/s.\n", rate / 1e3));
    }
    if !comparisons.is_empty() {
        sections.push("Times are microseconds, replayed from a CUDA graph.\n".into());
        sections.push(times(comparisons));
    }
    let figures: Vec<_> = results.rows.iter().filter_map(figure).collect();
    if !figures.is_empty() {
        sections.push(table(&["Measure", "Work", "Value"], figures));
    }
    sections.join("\n")
}

/// Each missed rule, and then the counts.
pub fn summary(comparisons: &[Comparison<'_>]) -> String {
    let with = |verdict| {
        comparisons.iter().filter(move |case| case.rule.is_some() && case.meets_rule() == verdict)
    };
    let missed = with(Some(false)).map(|case| {
        let [percent, speed_up, rule, _] = judgement(case);
        let Row { op, work, .. } = case.ours;
        let share = if percent == ABSENT { String::new() } else { format!("{percent} of copy, ") };
        format!("missed: {op} on {work}: {share}speed-up {speed_up}; needs {rule}\n")
    });
    let counts = [Some(true), Some(false), None].map(|verdict| with(verdict).count());
    let (missed, [met, unmet, unjudged]) = (missed.collect::<String>(), counts);
    format!("{missed}rules: {met} met, {unmet} missed, {unjudged} with nothing to compare to")
}

/// At least three significant digits, and no exponent.
pub fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

fn times(comparisons: &[Comparison<'_>]) -> String {
    let peers: BTreeSet<&str> =
        comparisons.iter().flat_map(|case| &case.peers).map(|row| row.peer.as_str()).collect();
    let mut header = vec!["Operation", "Work", US, "Of copy"];
    header.extend(&peers);
    header.extend(["Speed-up", "Rule", "Result"]);
    let time = |row: &Row| match row.graph {
        Some(time) => number(time),
        None if row.other::<String>("error").is_some() => "failed".into(),
        None => ABSENT.into(),
    };
    let lines = comparisons.iter().map(|case| {
        let [percent, speed_up, rule, verdict] = judgement(case);
        let mut cells =
            vec![case.ours.op.clone(), case.ours.work.clone(), time(case.ours), percent];
        cells.extend(peers.iter().map(|&peer| {
            case.peers.iter().find(|row| row.peer == peer).map_or(ABSENT.into(), |row| time(row))
        }));
        cells.extend([speed_up, rule, verdict]);
        cells
    });
    table(&header, lines.collect())
}

/// The share of copy, the speed-up, the rule and whether it is met.
fn judgement(case: &Comparison<'_>) -> [String; 4] {
    // Rounded down, so that a near miss does not read as meeting its rule.
    let down = |value: f64, parts: f64| (value * parts).floor() / parts;
    let cells = [
        case.percent_of_copy(case.ours).map(|percent| format!("{:.1}%", down(percent, 10.0))),
        case.speed_up().map(|factor| format!("{:.2}×", down(factor, 100.0))),
        case.rule.map(|rule| rule.to_string()),
        case.meets_rule().map(|met| if met { "met" } else { "**missed**" }.into()),
    ];
    cells.map(|cell| cell.unwrap_or(ABSENT.into()))
}

fn figure(row: &Row) -> Option<Vec<String>> {
    let value = format!("{} {}", number(row.value?), row.unit.as_ref()?);
    Some(vec![row.op.clone(), row.work.clone(), value])
}

fn table(header: &[&str], lines: Vec<Vec<String>>) -> String {
    let head = [header.join(" | "), vec!["---"; header.len()].join(" | ")];
    let body = lines.into_iter().map(|cells| cells.join(" | "));
    head.into_iter().chain(body).map(|line| format!("| {line} |\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::Rules;

    #[test]
    fn times_and_other_figures_get_a_table_each() {
        let mut results = Results::default();
        let rows = r#"[
            {"op": "copy", "work": "2GiB", "peer": "fusedstep", "bytes": 3000000, "eager": 1},
            {"op": "sgd", "work": "gpt2", "peer": "fusedstep", "bytes": 30000000, "graph": 12.5},
            {"op": "sgd", "work": "gpt2", "peer": "torch", "graph": 250},
            {"op": "sgd", "work": "gpt2", "peer": "apex", "eager": 1, "error": "no capture"},
            {"op": "cold-start", "work": "any", "peer": "fusedstep", "value": 0.5, "unit": "s"}
        ]"#;
        results.merge(rows).unwrap();
        let comparisons = Comparison::all(&results, &Rules::committed().unwrap());
        let text = markdown(&results, &comparisons);
        let sgd =
            "| sgd | gpt2 | 12.5 | 80.0% | failed | 250 | 20.00× | 97% of copy | **missed** |";
        for line in ["A device copy moves 3000 GB/s.", sgd, "| cold-start | any | 0.500 s |"] {
            assert!(text.lines().any(|found| found == line), "no `{line}` in\n{text}");
        }
        assert!(summary(&comparisons).contains("0 met, 1 missed"));
    }
}
