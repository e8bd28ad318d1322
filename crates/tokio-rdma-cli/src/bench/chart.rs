//! The latency histogram.

use std::time::Duration;

use serde::Serialize;
use tokio_rdma_load::Histogram;

const BAR_WIDTH: u64 = 40;

/// The operations that took less than `below_ns`, and are in no earlier bucket.
#[derive(Debug, PartialEq, Serialize)]
pub struct Bucket {
    below_ns: u64,
    count: u64,
}

/// Buckets that end at 1, 2 and 5 times each power of ten, from the first in use to the last.
pub fn buckets(latency: &Histogram<u64>) -> Vec<Bucket> {
    let bounds = (0..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
    let empty = |below_ns| Bucket { below_ns, count: 0 };
    let mut buckets: Vec<_> = bounds.chain([u64::MAX]).map(empty).collect();
    for value in latency.iter_recorded() {
        let nanos = value.value_iterated_to();
        let index = buckets.partition_point(|bucket| bucket.below_ns <= nanos);
        let index = index.min(buckets.len() - 1);
        buckets[index].count += value.count_at_value();
    }
    while buckets.pop_if(|bucket| bucket.count == 0).is_some() {}
    let used = buckets.into_iter().skip_while(|bucket| bucket.count == 0);
    used.collect()
}

/// One line for each bucket. A bucket that is not empty always shows.
pub fn draw(buckets: &[Bucket]) -> String {
    let total: u64 = buckets.iter().map(|bucket| bucket.count).sum();
    let most = buckets.iter().map(|bucket| bucket.count).max().unwrap_or(1);
    let lines = buckets.iter().map(|&Bucket { below_ns, count }| {
        let bound = format!("{:?}", Duration::from_nanos(below_ns));
        let share = 100.0 * count as f64 / total as f64;
        let bar = "#".repeat((count * BAR_WIDTH).div_ceil(most) as usize);
        format!("\n  < {bound:>5} {count:>10} {share:>6.2}% {bar}")
            .trim_end()
            .to_owned()
    });
    lines.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sample_is_drawn_once() {
        let mut latency = Histogram::new(3).unwrap();
        assert_eq!(buckets(&latency), []);
        latency.record_n(1_500, 999).unwrap();
        latency.record(7_000).unwrap();
        let expected = "
  <   2µs        999  99.90% ########################################
  <   5µs          0   0.00%
  <  10µs          1   0.10% #";
        assert_eq!(draw(&buckets(&latency)), expected);
    }
}
