//! The switch's end of a capture: frames go from the data threads to a stream, and never wait.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::mpsc::{self, error::TrySendError};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::io::control::proto::{CaptureRequest, CapturedFrame, CapturedFrames};
use crate::server::control::Control;
use crate::server::control::door::Hold;

/// The frames that may wait for a caller: 144 MiB of the longest messages.
const BACKLOG: usize = 16_384;
/// The most frames in a reply.
const BATCH: usize = 256;

pub(super) type Frames = ReceiverStream<Result<CapturedFrames, Status>>;

/// Taps every data thread until `requests` closes. `None` if a thread has stopped.
pub(super) async fn start(
    control: &Control,
    hold: Hold,
    mut requests: Streaming<CaptureRequest>,
) -> Option<Frames> {
    let (taps, mut backlog) = mpsc::channel(BACKLOG);
    let lost = Arc::new(AtomicU64::new(0));
    let count = Arc::clone(&lost);
    let tap = move |time: Duration, frame: &[u8]| {
        match taps.try_reserve() {
            Ok(place) => place.send(CapturedFrame {
                microseconds_since_1970: time.as_micros() as u64,
                ethernet: frame.into(),
            }),
            Err(TrySendError::Full(())) => _ = count.fetch_add(1, Relaxed),
            Err(TrySendError::Closed(())) => return false,
        }
        true
    };
    control.data.add_taps(move || Box::new(tap.clone())).await?;

    let (replies, stream) = mpsc::channel(1);
    tokio::spawn(async move {
        let _hold = hold;
        tracing::info!("a capture began");
        let (mut frames, mut is_over) = (Vec::new(), false);
        loop {
            let reply = CapturedFrames {
                frames: std::mem::take(&mut frames),
                lost: lost.load(Relaxed),
            };
            if replies.send(Ok(reply)).await.is_err() || is_over {
                break;
            }
            tokio::select! {
                biased;
                _ = requests.message(), if !backlog.is_closed() => backlog.close(),
                count = backlog.recv_many(&mut frames, BATCH) => is_over = count == 0,
            }
        }
        tracing::info!(lost = lost.load(Relaxed), "a capture ended");
    });
    Some(stream.into())
}
