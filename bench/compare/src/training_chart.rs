//! The rows of `finetune.py` as charts: the speed of a training step, and loss curves.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::chart::{FAINT_INK, GRID, INK, OUR_BAR, PEER_BAR, font};
use crate::rows::{Results, Row, US};
use crate::table::number;

const SIZE: (u32, u32) = (950, 290);
const BARS_WIDTH: u32 = 590;
const MUON_SIZE: (u32, u32) = (520, 290);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A legend's label, and the loss at each step.
type Curve<'a> = (&'a str, Vec<f64>);

/// The steps' speeds beside our loss and PyTorch's. `None` if no training step was timed.
pub fn svg(results: &Results) -> Result<Option<String>> {
    let steps = results.rows.iter().filter(|row| row.op == "training-step");
    let mut bars: Vec<_> = steps.filter_map(Bar::of).collect();
    if bars.is_empty() {
        return Ok(None);
    }
    bars.sort_by(|a, b| b.tokens_per_second.total_cmp(&a.tokens_per_second));
    let curves = ["torch", US].map(|peer| curve(results, peer, name(peer)));
    let text = draw_page(SIZE, |page| {
        let (left, right) = page.split_horizontally(BARS_WIDTH);
        draw_bars(&left, &bars)?;
        let [Some(peer), Some(ours)] = curves else { return Ok(()) };
        draw_curves(&right, [peer, ours])
    });
    text.map(Some)
}

/// Our loss with Muon and with AdamW. `None` unless there are both.
pub fn muon_svg(results: &Results) -> Result<Option<String>> {
    let curves = curve(results, US, "AdamW").zip(curve(results, "fusedstep-muon", "Muon"));
    curves.map(|both| draw_page(MUON_SIZE, |page| draw_curves(page, both.into()))).transpose()
}

fn curve<'a>(results: &Results, peer: &str, label: &'a str) -> Option<Curve<'a>> {
    let row = results.rows.iter().find(|row| row.op == "training-loss" && row.peer == peer)?;
    Some((label, row.other("losses")?))
}

fn draw_page(size: (u32, u32), draw: impl FnOnce(&Area<'_>) -> Result<()>) -> Result<String> {
    let mut text = String::new();
    {
        let page = SVGBackend::with_string(&mut text, size).into_drawing_area();
        page.fill(&WHITE)?;
        draw(&page)?;
        page.present()?;
    }
    Ok(text)
}

fn name(peer: &str) -> &str {
    match peer {
        US => "candle + fusedstep",
        "candle" => "Stock candle",
        "torch" => "PyTorch",
        "compile" => "torch.compile",
        other => other,
    }
}

struct Bar<'a> {
    peer: &'a str,
    tokens_per_second: f64,
    details: String,
}

impl<'a> Bar<'a> {
    fn of(row: &'a Row) -> Option<Self> {
        let (time, batch, peak) =
            (row.eager?, row.other::<u64>("batch")?, row.other::<f64>("peak_mib")?);
        Some(Self {
            peer: &row.peer,
            tokens_per_second: 1e6 * row.other::<f64>("tokens")? / time,
            details: format!(
                "batch {batch}: {} ms, {} GiB",
                number(time / 1e3),
                number(peak / 1024.0)
            ),
        })
    }
}

fn draw_bars(area: &Area<'_>, bars: &[Bar<'_>]) -> Result<()> {
    let chart = ChartBuilder::on(area)
        .caption("Training tokens a second (longer is better)", font(21, &INK))
        .margin(14)
        .y_label_area_size(180)
        .build_cartesian_2d(0.0..bars[0].tokens_per_second * 1.2, bars.len() as f64..0.0)?;
    let plot = chart.plotting_area();
    // Labels go on the `area`, since the chart would pull them inside its own.
    let label = |text: String, at, side: HPos, style: TextStyle<'static>| {
        let ((x, y), gap) =
            (plot.map_coordinate(&at), if matches!(side, HPos::Left) { 6 } else { -10 });
        area.draw(&Text::new(text, (x + gap, y), style.pos(Pos::new(side, VPos::Center))))
    };
    for (index, Bar { peer, tokens_per_second: speed, details }) in bars.iter().enumerate() {
        let (top, fill) = (index as f64, if *peer == US { OUR_BAR } else { PEER_BAR });
        plot.draw(&Rectangle::new([(0.0, top + 0.2), (*speed, top + 0.85)], fill.filled()))?;
        label(name(peer).into(), (0.0, top + 0.37), HPos::Right, font(19, &INK))?;
        label(details.clone(), (0.0, top + 0.7), HPos::Right, font(15, &FAINT_INK))?;
        label(format!("{:.0}k", speed / 1e3), (*speed, top + 0.53), HPos::Left, font(19, &INK))?;
    }
    Ok(())
}

/// The second is a thin line on top of the first's thick one, so that both show where they agree.
fn draw_curves(area: &Area<'_>, curves: [Curve<'_>; 2]) -> Result<()> {
    let steps = curves[0].1.len().max(curves[1].1.len());
    let highest = curves.iter().flat_map(|(_, losses)| losses).copied().fold(0.0, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption("Training loss at each step", font(21, &INK))
        .margin(14)
        .x_label_area_size(24)
        .y_label_area_size(30)
        .build_cartesian_2d(0.0..steps as f64, 0.0..highest)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .x_labels(4)
        .y_labels(6)
        .x_label_formatter(&|step| format!("{step:.0}"))
        .y_label_formatter(&|loss| format!("{loss:.0}"))
        .label_style(font(15, &FAINT_INK))
        .draw()?;
    let styles = [PEER_BAR.stroke_width(5), OUR_BAR.stroke_width(1)];
    for ((label, losses), style) in curves.into_iter().zip(styles) {
        let points: Vec<_> = (1..).map(f64::from).zip(losses).collect();
        chart
            .draw_series([PathElement::new(points, style)])?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(SeriesLabelPosition::UpperRight).label_font(font(15, &INK)).draw()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_smaller_batch_is_charted_by_its_own_tokens() -> Result<()> {
        let mut results = Results::default();
        assert!(svg(&results)?.is_none());
        results.merge(
            r#"[{"op": "training-step", "work": "m", "peer": "candle", "eager": 500000, "batch": 4,
                 "tokens": 4000, "peak_mib": 2048},
                {"op": "training-loss", "work": "m", "peer": "torch", "losses": [3, 2]},
                {"op": "training-loss", "work": "m", "peer": "fusedstep", "losses": [3, 2]}]"#,
        )?;
        let text = svg(&results)?.unwrap();
        for label in ["Stock candle", "8k", "batch 4: 500 ms, 2.00 GiB", "PyTorch"] {
            assert!(text.contains(label), "no `{label}` in {text}");
        }
        assert!(muon_svg(&results)?.is_none());
        Ok(())
    }
}
