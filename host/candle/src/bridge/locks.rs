//! Holds the storage locks of many tensors at once.

use std::ptr;

use candle_core::{Storage, StorageMutRef, StorageRef, Tensor};
use parking_lot::RwLock;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

pub enum Guard<'a> {
    Read(StorageRef<'a>),
    Write(StorageMutRef<'a>),
}

#[derive(Clone, Copy)]
struct Request<'a> {
    lock: &'a RwLock<Storage>,
    access: Access,
}

impl<'a> Request<'a> {
    fn wait(self) -> Guard<'a> {
        match self.access {
            Access::Read => Guard::Read(self.lock.read()),
            Access::Write => Guard::Write(self.lock.write()),
        }
    }

    fn attempt(self) -> Option<Guard<'a>> {
        match self.access {
            Access::Read => self.lock.try_read().map(Guard::Read),
            Access::Write => self.lock.try_write().map(Guard::Write),
        }
    }
}

/// The lock on a tensor's storage. candle's in-place operations lend one storage at a time, and a
/// step needs them all at once.
pub fn of(tensor: &Tensor) -> &RwLock<Storage> {
    StorageRef::rwlock(&tensor.storage_and_layout().0)
}

/// Locks each storage once, however many tensors share it. Returns the guards, and for each tensor
/// the index of its guard.
pub fn lock_all<'a>(
    tensors: impl Iterator<Item = (&'a Tensor, Access)>,
) -> (Vec<Guard<'a>>, Vec<usize>) {
    let requests = tensors.map(|(tensor, access)| Request { lock: of(tensor), access });
    let mut requests: Vec<_> = requests.enumerate().collect();
    requests.sort_unstable_by_key(|(_, request)| ptr::from_ref(request.lock));

    let mut guard_of = vec![0; requests.len()];
    let mut merged: Vec<Request<'a>> = Vec::with_capacity(requests.len());
    for (tensor, request) in requests {
        match merged.last_mut().filter(|last| ptr::eq(last.lock, request.lock)) {
            Some(last) => last.access = last.access.max(request.access),
            None => merged.push(request),
        }
        guard_of[tensor] = merged.len() - 1;
    }
    (acquire(&merged), guard_of)
}

/// Never waits for one lock while it holds another. candle locks an operation's arguments in their
/// own order, so no order of ours could rule out a deadlock with a thread that evaluates the model.
fn acquire<'a>(requests: &[Request<'a>]) -> Vec<Guard<'a>> {
    let mut contended = 0;
    loop {
        let mut awaited = requests.get(contended).map(|request| request.wait());
        let attempts = requests.iter().enumerate().map(|(index, request)| {
            if index == contended { awaited.take() } else { request.attempt() }.ok_or(index)
        });
        match attempts.collect() {
            Ok(guards) => return guards,
            Err(busy) => contended = busy,
        }
    }
}
