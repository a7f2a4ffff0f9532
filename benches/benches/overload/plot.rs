//! Draws the goodput as bars: a panel for each case, a group for each load, a bar for each stack.

use crate::Row;

/// Told apart with any colour vision.
const COLOURS: [&str; 7] =
    ["#0072b2", "#444444", "#d55e00", "#e69f00", "#999999", "#cc79a7", "#009e73"];
const COLUMNS: usize = 2;
const LEFT: usize = 36;
const PANEL_WIDTH: usize = 420;
const PANEL_HEIGHT: f64 = 165.0;
const LEGEND_HEIGHT: f64 = 30.0;
const FULL_BAR: f64 = 110.0;

pub fn svg(rows: &[Row], stacks: &[&str]) -> String {
    let mut shapes = Vec::new();
    for (n, (stack, colour)) in stacks.iter().zip(COLOURS).enumerate() {
        shapes.push(rect(LEFT + 120 * n, 11.0, 10, 10.0, colour));
        shapes.push(text(LEFT + 120 * n + 15, 20.0, "start", stack));
    }
    let cases: Vec<_> = rows.chunk_by(|a, b| a.trial.case.name == b.trial.case.name).collect();
    for (n, rows) in cases.iter().enumerate() {
        let left = LEFT + (LEFT + PANEL_WIDTH) * (n % COLUMNS);
        shapes.extend(panel(rows, left, LEGEND_HEIGHT + PANEL_HEIGHT * (n / COLUMNS) as f64));
    }

    let width = (LEFT + PANEL_WIDTH) * COLUMNS + 10;
    let height = LEGEND_HEIGHT + PANEL_HEIGHT * cases.len().div_ceil(COLUMNS) as f64;
    let (background, shapes) = (rect(0, 0.0, width, height, "white"), shapes.join("\n"));
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='11'>\n{background}\n{shapes}\n</svg>\n"
    )
}

fn panel(rows: &[Row], left: usize, top: f64) -> Vec<String> {
    let baseline = top + 28.0 + FULL_BAR;
    let y_of = |goodput: f64| baseline - FULL_BAR * goodput;
    let title = format!("Goodput: {}", rows[0].trial.case.name);
    let mut shapes = vec![text(left, top + 16.0, "start", title)];
    for goodput in [0.0, 0.5, 1.0] {
        shapes.push(rect(left, y_of(goodput), PANEL_WIDTH, 1.0, "#ddd"));
        shapes.push(text(left - 6, y_of(goodput) + 4.0, "end", goodput));
    }
    let group = PANEL_WIDTH / rows.len();
    for (n, Row { trial, scores }) in rows.iter().enumerate() {
        let (left, bar) = (left + group * n, group / (scores.len() + 1));
        for (n, (score, colour)) in scores.iter().zip(COLOURS).enumerate() {
            let top = y_of(score.goodput);
            shapes.push(rect(left + bar / 2 + bar * n, top, bar - 1, baseline - top, colour));
        }
        shapes.push(text(left + group / 2, baseline + 15.0, "middle", trial.load));
    }
    shapes
}

fn rect(x: usize, y: f64, width: usize, height: f64, fill: &str) -> String {
    format!("<rect x='{x}' y='{y:.1}' width='{width}' height='{height:.1}' fill='{fill}'/>")
}

fn text(x: usize, y: f64, anchor: &str, words: impl std::fmt::Display) -> String {
    format!("<text x='{x}' y='{y:.1}' text-anchor='{anchor}'>{words}</text>")
}
