//! rdma-io as a counter client: `shared JOB...` on one connection, or `own JOB...` on one a task.

use std::env;
use std::rc::Rc;
use std::time::Instant;

use peers::{Job, Result};
use rdma_io::async_cm::AsyncCmId;
use rdma_io::async_cq::AsyncCq;
use rdma_io::async_qp::AsyncQp;
use rdma_io::cm::{ConnParam, PortSpace};
use rdma_io::mr::{AccessFlags, OwnedMemoryRegion, RemoteMr};
use rdma_io::qp::QpInitAttr;
use tokio::task::{JoinSet, LocalSet};

const QUEUE: u16 = 128;

struct Link {
    pair: AsyncQp,
    /// Eight bytes for each task's prior value.
    cells: OwnedMemoryRegion,
    _id: AsyncCmId,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    let (job, shared) = match &Vec::from_iter(args.iter().map(String::as_str))[..] {
        [mode @ ("shared" | "own"), job @ ..] => (Job::parse(job)?, *mode == "shared"),
        _ => return Err("usage: rdma-io-peer shared|own JOB...".into()),
    };
    let mut links = Vec::new();
    for _ in 0..if shared { 1 } else { job.tasks } {
        links.push(Rc::new(connect(job).await?));
    }

    let (start, local, mut tasks) = (Instant::now(), LocalSet::new(), JoinSet::new());
    for (task, link) in (0..job.tasks).zip(links.iter().cycle()) {
        tasks.spawn_local_on(count(job, task, Rc::clone(link)), &local);
    }
    while let Some(result) = local.run_until(tasks.join_next()).await {
        result??;
    }
    job.finish(start)
}

async fn connect(job: Job) -> Result<Link> {
    let id = AsyncCmId::new(PortSpace::Tcp)?;
    id.resolve_addr(None, &job.server, 10_000).await?;
    id.resolve_route(10_000).await?;
    let context = id.verbs_context().ok_or("the route has no device")?;
    let domain = id.alloc_pd()?;
    let sends = AsyncCq::create_tokio(context.clone(), QUEUE.into())?;
    let receives = AsyncCq::create_tokio(context, QUEUE.into())?;
    let sizes = QpInitAttr {
        max_send_wr: QUEUE.into(),
        ..QpInitAttr::default()
    };
    let pair = id.create_qp_with_cq(&domain, &sizes, Some(sends.cq()), Some(receives.cq()))?;
    // To librdmacm this depth means the device's limit.
    let parameters = ConnParam {
        initiator_depth: u8::MAX,
        responder_resources: u8::MAX,
        retry_count: 6,
        ..ConnParam::default()
    };
    id.connect(&parameters).await?;
    Ok(Link {
        pair: AsyncQp::new(pair, sends, receives),
        cells: domain.reg_mr_owned(vec![0; 8 * job.tasks as usize], AccessFlags::LOCAL_WRITE)?,
        _id: id,
    })
}

async fn count(job: Job, task: u64, link: Rc<Link>) -> Result<()> {
    let word = RemoteMr {
        addr: job.word,
        rkey: job.rkey,
        len: 8,
    };
    let (Link { pair, cells, .. }, cell) = (&*link, 8 * task as usize);
    let mut last = None;
    for _ in 0..job.each {
        let completion = pair.fetch_and_add(cells, cell, &word, 0, 1, task).await?;
        let prior = Some(u64::from_ne_bytes(
            cells.as_slice()[cell..][..8].try_into()?,
        ));
        if !completion.is_success() || prior <= last {
            return Err(format!("{:?}: {prior:?} after {last:?}", completion.status()).into());
        }
        last = prior;
    }
    Ok(())
}
