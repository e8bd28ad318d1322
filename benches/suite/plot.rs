//! Lines on two logarithmic axes, as SVG.

use std::fmt;

const COLOURS: [&str; 3] = ["#0072b2", "#d55e00", "#009e73"];
// The edges of the plotting area, in a picture of 720 by 380.
const LEFT: f64 = 80.0;
const RIGHT: f64 = 600.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 320.0;

pub struct Plot {
    pub title: String,
    pub x: &'static str,
    pub y: &'static str,
    /// Each has a label and two or more points, whose coordinates are above 0.
    pub lines: Vec<(&'static str, Vec<(f64, f64)>)>,
}

impl fmt::Display for Plot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let points = || self.lines.iter().flat_map(|line| &line.1);
        let mut xs = Vec::from_iter(points().map(|point| point.0));
        xs.sort_by(f64::total_cmp);
        xs.dedup();
        let powers = || points().map(|point| point.1.log10().floor() as i32);
        let (low, high) = (powers().min().unwrap_or(0), powers().max().unwrap_or(0) + 1);
        let across = |x: f64| LEFT + (RIGHT - LEFT) * (x / xs[0]).log(xs[xs.len() - 1] / xs[0]);
        let up =
            |y: f64| BOTTOM - (BOTTOM - TOP) * (y.log10() - f64::from(low)) / f64::from(high - low);

        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 380" width="720" font-family="sans-serif" font-size="13">
<rect width="720" height="380" fill="white"/>"#
        )?;
        text(f, (360.0, 22.0), "middle", "black", &self.title)?;
        text(f, (340.0, 365.0), "middle", "black", self.x)?;
        text(f, (10.0, TOP - 14.0), "start", "black", self.y)?;
        for tick in (low..=high).map(|power| 10f64.powi(power)) {
            let y = up(tick);
            writeln!(f, r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="silver"/>"#)?;
            text(f, (LEFT - 8.0, y + 4.0), "end", "black", &short(tick))?;
        }
        for &tick in &xs {
            let place = (across(tick), BOTTOM + 20.0);
            text(f, place, "middle", "black", &tick.to_string())?;
        }
        for (row, ((label, points), colour)) in self.lines.iter().zip(COLOURS).enumerate() {
            let mut path = String::new();
            for &(x, y) in points {
                let (x, y) = (across(x), up(y));
                path += &format!(" {x:.1},{y:.1}");
                writeln!(
                    f,
                    r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{colour}"/>"#
                )?;
            }
            let style = format!(r#"fill="none" stroke="{colour}" stroke-width="2""#);
            writeln!(f, r#"<polyline points="{path}" {style}/>"#)?;
            let place = (RIGHT + 20.0, TOP + 10.0 + 20.0 * row as f64);
            text(f, place, "start", colour, label)?;
        }
        writeln!(f, "</svg>")
    }
}

fn text(
    f: &mut fmt::Formatter<'_>,
    (x, y): (f64, f64),
    anchor: &str,
    colour: &str,
    text: &str,
) -> fmt::Result {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    writeln!(
        f,
        r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#
    )
}

fn short(value: f64) -> String {
    match value {
        1e6.. => format!("{}M", value / 1e6),
        1e3.. => format!("{}k", value / 1e3),
        _ => value.to_string(),
    }
}
