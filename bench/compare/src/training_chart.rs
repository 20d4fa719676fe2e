//! The rows of `finetune.py` as a chart: the speed of a training step, beside the loss curves.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::chart::{FAINT_INK, GRID, INK, OUR_BAR, PEER_BAR, font};
use crate::rows::{Results, Row, US};
use crate::table::number;

const SIZE: (u32, u32) = (950, 290);
const BARS_WIDTH: u32 = 590;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// `None` if no training step was timed.
pub fn svg(results: &Results) -> Result<Option<String>> {
    let of = |op| results.rows.iter().filter(move |row| row.op == op);
    let mut bars: Vec<_> = of("training-step").filter_map(Bar::of).collect();
    if bars.is_empty() {
        return Ok(None);
    }
    bars.sort_by(|a, b| b.tokens_per_second.total_cmp(&a.tokens_per_second));
    let curve = |row: &Row| Some((row.peer.clone(), row.other::<Vec<f64>>("losses")?));
    let curves: Vec<_> = of("training-loss").filter_map(curve).collect();

    let mut text = String::new();
    {
        let page = SVGBackend::with_string(&mut text, SIZE).into_drawing_area();
        page.fill(&WHITE)?;
        let (left, right) = page.split_horizontally(BARS_WIDTH);
        draw_bars(&left, &bars)?;
        draw_curves(&right, &curves)?;
        page.present()?;
    }
    Ok(Some(text))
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

/// Ours is a thin line on top of the peer's thick one, so that both show where they agree.
fn draw_curves(area: &Area<'_>, curves: &[(String, Vec<f64>)]) -> Result<()> {
    let Some(steps) = curves.iter().map(|(_, losses)| losses.len()).max() else { return Ok(()) };
    let highest = curves.iter().flat_map(|(_, losses)| losses).copied().fold(0.0, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption("Training loss at each step", font(21, &INK))
        .margin(14)
        .x_label_area_size(24)
        .y_label_area_size(30)
        .build_cartesian_2d(0..steps, 0.0..highest)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .x_labels(4)
        .y_labels(6)
        .y_label_formatter(&|loss| format!("{loss:.0}"))
        .label_style(font(15, &FAINT_INK))
        .draw()?;
    let (ours, peers): (Vec<_>, Vec<_>) = curves.iter().partition(|(peer, _)| peer == US);
    for (peer, losses) in peers.into_iter().chain(ours) {
        let style = if peer == US { OUR_BAR.stroke_width(1) } else { PEER_BAR.stroke_width(5) };
        let points: Vec<_> = (1..).zip(losses.iter().copied()).collect();
        chart
            .draw_series([PathElement::new(points, style)])?
            .label(name(peer))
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
                {"op": "training-loss", "work": "m", "peer": "torch", "losses": [3, 2]}]"#,
        )?;
        let text = svg(&results)?.unwrap();
        for label in ["Stock candle", "8k", "batch 4: 500 ms, 2.00 GiB", "PyTorch"] {
            assert!(text.contains(label), "no `{label}` in {text}");
        }
        Ok(())
    }
}
