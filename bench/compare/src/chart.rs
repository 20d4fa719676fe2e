//! The results as a bar chart: each operation's speed against a device copy, beside its peers'.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::comparison::Comparison;
use crate::rows::{Row, US};
use crate::table::number;

const WIDTH: u32 = 950;
const BAR_HEIGHT: u32 = 15;
/// The title, the axis and the margins.
const FRAME_HEIGHT: u32 = 110;
const LABEL_WIDTH: u32 = 220;

pub const INK: RGBColor = RGBColor(0x24, 0x29, 0x2f);
pub const FAINT_INK: RGBColor = RGBColor(0x65, 0x6d, 0x76);
pub const GRID: RGBColor = RGBColor(0xe4, 0xe7, 0xeb);
pub const OUR_BAR: RGBColor = RGBColor(0x1f, 0x6f, 0xd0);
pub const PEER_BAR: RGBColor = RGBColor(0xb4, 0xbc, 0xc6);

/// The x axis is the percentage of copy bandwidth, and the y axis counts bars.
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

/// One operation's bars, ours first, each with its percent of copy.
struct Group<'a> {
    ours: &'a Row,
    bars: Vec<(&'a Row, f64)>,
}

impl<'a> Group<'a> {
    fn of(case: &Comparison<'a>) -> Option<Self> {
        let bar = |row: &'a Row| Some((row, case.percent_of_copy(row)?));
        let mut bars: Vec<_> = case.peers.iter().copied().filter_map(bar).collect();
        bars.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        bars.insert(0, bar(case.ours)?);
        Some(Self { ours: case.ours, bars })
    }

    /// The group's height in bars, with the gap below it. Its label needs at least two.
    fn height(&self) -> u32 {
        self.bars.len().max(2) as u32 + 1
    }
}

/// Charts each operation on the workload `work`, or else on the first that it was measured on.
pub fn svg(comparisons: &[Comparison<'_>], work: &str) -> Result<String> {
    let groups: Vec<_> = comparisons
        .chunk_by(|a, b| a.ours.op == b.ours.op)
        .map(|cases| cases.iter().find(|case| case.ours.work == work).unwrap_or(&cases[0]))
        .filter_map(Group::of)
        .collect();
    let mut text = String::new();
    draw(&groups, &mut text)?;
    Ok(text)
}

fn draw(groups: &[Group<'_>], text: &mut String) -> Result<()> {
    let height = groups.iter().map(Group::height).sum::<u32>().max(1);
    let longest = groups.iter().flat_map(|group| &group.bars).fold(100.0, |a, bar| bar.1.max(a));
    let size = (WIDTH, FRAME_HEIGHT + height * BAR_HEIGHT);
    let page = SVGBackend::with_string(text, size).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption("Speed against a device-to-device copy (longer is better)", font(21, &INK))
        .margin(14)
        .x_label_area_size(44)
        .y_label_area_size(LABEL_WIDTH)
        .build_cartesian_2d(0.0..longest * 1.22, f64::from(height)..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .disable_y_axis()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .x_labels(7)
        .x_label_formatter(&|percent| format!("{percent:.0}%"))
        .label_style(font(15, &FAINT_INK))
        .x_desc(
            "The least bytes that the work must move, over its time, as a share of the copy rate",
        )
        .draw()?;
    let mut top = 0.5;
    for group in groups {
        draw_group(&page, &chart, group, top)?;
        top += f64::from(group.height());
    }
    Ok(page.present()?)
}

/// Labels go on the `page`, since the chart would pull them inside its own area.
fn draw_group(
    page: &DrawingArea<SVGBackend<'_>, Shift>,
    chart: &Chart<'_, '_>,
    group: &Group<'_>,
    top: f64,
) -> Result<()> {
    let area = chart.plotting_area();
    let label = |text: String, at: (f64, f64), side: HPos, style: TextStyle<'static>| {
        let gap = if matches!(side, HPos::Left) { 6 } else { -10 };
        let style = style.pos(Pos::new(side, VPos::Center));
        let (x, y) = area.map_coordinate(&at);
        page.draw(&Text::new(text, (x + gap, y), style))
    };
    label(group.ours.op.clone(), (0.0, top + 0.5), HPos::Right, font(17, &INK))?;
    label(group.ours.work.clone(), (0.0, top + 1.5), HPos::Right, font(14, &FAINT_INK))?;
    for (index, &(row, percent)) in group.bars.iter().enumerate() {
        let y = top + index as f64;
        let (fill, ink) = if row.peer == US { (OUR_BAR, &INK) } else { (PEER_BAR, &FAINT_INK) };
        area.draw(&Rectangle::new([(0.0, y + 0.07), (percent, y + 0.93)], fill.filled()))?;
        let text = format!("{} {} µs", row.peer, row.graph.map(number).unwrap_or_default());
        label(text, (percent, y + 0.5), HPos::Left, font(14, ink))?;
    }
    Ok(())
}

pub fn font(size: u32, colour: &'static RGBColor) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(colour)
}
