//! The timed loops of the `ringbell` path.

use crate::bench::endpoint::{each_batch, each_request};
use crate::bench::meter::forget_contents;
use ringbell::{
    Batch, Destination, Inline, PageImmediate, PageList, Pages, PostError, RC, ReceiveQueue,
    Region, RemoteAddress, RemoteRegion, SendQueue, SharedReceiveQueue, Slice, Transfer, Transport,
    UD,
};

type Posted = Result<(), PostError>;

pub struct Regions {
    pub local: Region<'static>,
    pub remote: RemoteRegion,
}

/// The operands of one kind of request.
pub trait Request: 'static {
    type Transport: Transport;

    fn push(&self, batch: &mut Batch<'_, Self::Transport>, regions: &Regions) -> Posted;
}

/// Defines a request's operands, and the call that pushes it.
macro_rules! request {
    ($name:ident on $transport:ty { $($field:ident: $type:ty),* }, |$batch:ident, $regions:pat_param| $call:expr) => {
        pub struct $name {
            $(pub $field: $type,)*
            pub id: u64,
        }

        impl Request for $name {
            type Transport = $transport;

            #[inline(always)]
            fn push(&self, $batch: &mut Batch<'_, $transport>, $regions: &Regions) -> Posted {
                let Self { $($field,)* id } = *self;
                $call.signal(id).push()
            }
        }
    };
}

request!(Write on RC { data: Slice<'static>, to: RemoteAddress }, |batch, _| batch.write(data, to));
request!(Read on RC { buffer: Slice<'static>, from: RemoteAddress }, |batch, _| batch.read(buffer, from));
request!(Send on RC { data: Slice<'static> }, |batch, _| batch.send(data));
request!(
    FetchAdd on RC { result: Slice<'static>, target: RemoteAddress, addend: u64 },
    |batch, _| batch.fetch_add(result, target, addend)
);
request!(
    Datagram on UD { data: Slice<'static>, to: &'static Destination },
    |batch, _| batch.send_to(data, to)
);
request!(
    SlicedWrite on RC { start: usize, end: usize, offset: u64 },
    |batch, regions| batch.write(regions.local.slice(start..end)?, regions.remote.at(offset)?)
);

/// An inline WRITE. Its length is `LEN`, as for a value of fixed size, or if that is 0 `data`'s.
pub struct InlineWrite<const LEN: usize> {
    data: *const [u8],
    to: RemoteAddress,
    id: u64,
}

impl<const LEN: usize> InlineWrite<LEN> {
    /// # Safety
    /// `data` is readable, and is not being written, whenever the request is pushed.
    pub unsafe fn new(data: *const [u8], to: RemoteAddress, id: u64) -> Self {
        assert!(LEN == 0 || LEN == data.len());
        Self { data, to, id }
    }
}

impl<const LEN: usize> Request for InlineWrite<LEN> {
    type Transport = RC;

    #[inline(always)]
    fn push(&self, batch: &mut Batch<'_>, _: &Regions) -> Posted {
        let len = if LEN == 0 { self.data.len() } else { LEN };
        // SAFETY: the constructor checked the length, and nothing writes or frees the bytes now.
        let bytes = unsafe { std::slice::from_raw_parts(self.data.cast(), len) };
        batch.write(Inline(bytes), self.to).signal(self.id).push()
    }
}

#[inline(never)]
pub fn post_lone<R: Request>(
    queue: &mut SendQueue<'_, R::Transport>,
    table: &[R],
    regions: &Regions,
) -> Posted {
    each_request(
        table,
        #[inline(always)]
        |request| {
            forget_contents(queue);
            let mut batch = queue.batch();
            request.push(&mut batch, regions)?;
            batch.ring();
            Ok(())
        },
    )
}

#[inline(never)]
pub fn post_batches<R: Request>(
    queue: &mut SendQueue<'_, R::Transport>,
    table: &[R],
    regions: &Regions,
    size: usize,
) -> Posted {
    each_batch(
        table,
        size,
        #[inline(always)]
        |requests| {
            forget_contents(queue);
            let mut batch = queue.batch();
            for request in requests {
                request.push(&mut batch, regions)?;
            }
            batch.ring();
            Ok(())
        },
    )
}

/// Each lap is one call, whose ids start at `first_id`.
#[inline(never)]
pub fn post_bulk(
    queue: &mut SendQueue<'_>,
    table: &[Transfer],
    regions: &Regions,
    first_id: u64,
) -> Posted {
    each_batch(
        table,
        table.len(),
        #[inline(always)]
        |transfers| {
            forget_contents(queue);
            let mut batch = queue.batch();
            if batch.write_bulk(&regions.local, &regions.remote, transfers, first_id)?
                != transfers.len()
            {
                return Err(PostError::Full);
            }
            batch.ring();
            Ok(())
        },
    )
}

/// Each lap is one transfer, whose ids start at `first_id`.
#[inline(never)]
pub fn post_pages(
    queue: &mut SendQueue<'_>,
    lists: &[PageList<'_>; 2],
    regions: &Regions,
    len: u32,
    first_id: u64,
) -> Posted {
    each_request(
        std::slice::from_ref(lists),
        #[inline(always)]
        |&[ours, theirs]| {
            forget_contents(queue);
            let Regions { local, remote } = regions;
            let mut pages = Pages::new(local, ours, remote, theirs, len, first_id)?;
            let mut batch = queue.batch();
            batch.write_pages(&mut pages, PageImmediate::None)?;
            batch.ring();
            (pages.remaining() == 0)
                .then_some(())
                .ok_or(PostError::Full)
        },
    )
}

#[inline(never)]
pub fn repost(queue: &mut ReceiveQueue<'_>, table: &[Receive], size: usize) -> Posted {
    each_batch(
        table,
        size,
        #[inline(always)]
        |_| {
            forget_contents(queue);
            queue.rearm(size as u32)
        },
    )
}

pub struct Receive {
    pub buffer: Slice<'static>,
    pub id: u64,
}

/// The two kinds of receive queue have the same calls and no trait in common.
macro_rules! post_receives {
    ($name:ident, $queue:ty) => {
        #[inline(never)]
        pub fn $name(queue: &mut $queue, table: &[Receive], size: usize) -> Posted {
            each_batch(
                table,
                size,
                #[inline(always)]
                |receives| {
                    forget_contents(queue);
                    let mut batch = queue.batch();
                    for receive in receives {
                        batch.push(receive.buffer, receive.id)?;
                    }
                    batch.ring();
                    Ok(())
                },
            )
        }
    };
}

post_receives!(post_receives, ReceiveQueue<'_>);
post_receives!(post_shared_receives, SharedReceiveQueue<'_>);
