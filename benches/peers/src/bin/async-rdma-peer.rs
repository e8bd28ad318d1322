//! async-rdma as a client: `swap DEVICE JOB...` or `talk DEVICE ADDR`.

use std::alloc::Layout;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{env, io, process};

use async_rdma::{
    ConnectionType, LocalMrReadAccess, LocalMrWriteAccess, MrToken, Rdma, RdmaBuilder, RemoteMr,
};
use peers::{Job, Result};
use tokio::task::JoinSet;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    match &Vec::from_iter(args.iter().map(String::as_str))[..] {
        ["swap", device, job @ ..] => swap(device, Job::parse(job)?).await,
        ["talk", device, addr] => talk(device, addr.parse()?).await,
        _ => Err("usage: async-rdma-peer swap DEVICE JOB... | talk DEVICE ADDR".into()),
    }
}

/// This asks for the device's largest depths.
async fn connect(device: &str, server: SocketAddr) -> io::Result<Rdma> {
    let builder = RdmaBuilder::default()
        .set_dev(device)
        .set_conn_type(ConnectionType::RCCM)
        .set_raw(true)
        .set_qp_max_send_wr(128)
        .set_max_cqe(128);
    // These go to C as they are.
    let (node, service) = (format!("{}\0", server.ip()), format!("{}\0", server.port()));
    builder.cm_connect(&node, &service).await
}

/// It has no fetch-and-add, and its compare-and-swap gives no value that could be checked.
async fn swap(device: &str, job: Job) -> Result<()> {
    let rdma = Arc::new(connect(device, job.server).await?);
    let token = MrToken {
        addr: job.word.try_into()?,
        len: 8,
        rkey: job.rkey,
        ddl: SystemTime::now() + Duration::from_secs(3600),
        // Every right, as `ibv_access_flags`. The server has the last word.
        access: 15,
    };
    let start = Instant::now();
    let mut tasks = JoinSet::new();
    for _ in 0..job.tasks {
        let rdma = Arc::clone(&rdma);
        tasks.spawn(async move {
            let mut word = RemoteMr::new(token);
            for _ in 0..job.each {
                rdma.atomic_cas(0, 0, &mut word).await?;
            }
            io::Result::Ok(())
        });
    }
    while let Some(result) = tasks.join_next().await {
        result??;
    }
    job.finish(start)
}

/// Sends messages to a server that must send each back reversed.
async fn talk(device: &str, server: SocketAddr) -> Result<()> {
    let rdma = connect(device, server).await?;
    for size in [1, 26, 129, 4097, 65_000] {
        let layout = Layout::array::<u8>(size)?;
        let bytes = Vec::from_iter((0..size).map(|at| (at % 251 + 1) as u8));
        let mut message = rdma.alloc_local_mr(layout)?;
        message.as_mut_slice().copy_from_slice(&bytes);
        let (reply, ()) = tokio::try_join!(rdma.receive_raw(layout), rdma.send_raw(&message))?;
        if !reply.as_slice().iter().eq(bytes.iter().rev()) {
            return Err(format!("the reply of {size} bytes is wrong").into());
        }
        println!("{size} bytes came back reversed");
    }
    process::exit(0)
}
