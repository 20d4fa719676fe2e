//! Addresses in device memory, and scalars that may live there.

use core::marker::PhantomData;
use core::num::NonZeroU64;

/// The device address of one or more `T`. `Option<Ptr<T>>` has the same layout.
#[derive(Debug)]
#[repr(transparent)]
pub struct Ptr<T>(NonZeroU64, PhantomData<fn() -> T>);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Ptr<T> {
    /// Wraps an address. Null, which only an empty range has, becomes a dangling address.
    #[inline(always)]
    pub fn new(address: u64) -> Self {
        const DANGLING: NonZeroU64 = NonZeroU64::new(256).unwrap();
        Self(NonZeroU64::new(address).unwrap_or(DANGLING), PhantomData)
    }

    /// The address.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0.get()
    }

    /// The address of element `index`.
    #[inline(always)]
    pub fn at(self, index: usize) -> Self {
        self.field(index * size_of::<T>())
    }

    /// The address of a `U` that lies `offset` bytes further on.
    #[inline(always)]
    pub fn field<U>(self, offset: usize) -> Ptr<U> {
        Ptr(self.0.saturating_add(offset as u64), PhantomData)
    }

    /// The same address, for another type.
    #[inline(always)]
    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0, PhantomData)
    }

    /// # Safety
    /// Element `index` is live, aligned and valid, and no other thread is writing it.
    #[inline(always)]
    pub(crate) unsafe fn read(self, index: u32) -> T {
        // SAFETY: the caller's conditions.
        unsafe { (self.address() as *const T).add(index as usize).read() }
    }

    /// # Safety
    /// Element `index` is aligned and valid, and stays live and unchanged for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn borrow<'a>(self, index: u32) -> &'a T {
        // SAFETY: the caller's conditions.
        unsafe { &*(self.address() as *const T).add(index as usize) }
    }

    /// # Safety
    /// Element `index` is live and aligned, and no other thread is using it.
    #[inline(always)]
    pub(crate) unsafe fn write(self, index: u32, value: T) {
        // SAFETY: the caller's conditions.
        unsafe { (self.address() as *mut T).add(index as usize).write(value) }
    }
}

/// A number that is fixed at launch, or read when the kernel runs.
#[derive(Clone, Copy, Debug)]
#[repr(C, u32)]
pub enum Scalar {
    /// Fixed at launch.
    Host(f64),
    /// Read when the kernel runs.
    Device(Ptr<f32>),
}

impl Scalar {
    /// # Safety
    /// A device scalar is live, and no thread is writing it.
    #[inline(always)]
    pub(crate) unsafe fn get<R: crate::rules::Real>(self) -> R {
        match self {
            Self::Host(value) => R::from_f64(value),
            // SAFETY: the caller's conditions.
            Self::Device(value) => R::from_f32(unsafe { value.read(0) }),
        }
    }
}

/// An optional overflow or skip flag. Kernels only ever raise it, which sets it to 1, and no launch
/// both reads and raises the same flag.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Flag(pub Option<Ptr<i32>>);

impl Flag {
    /// # Safety
    /// The flag is live, and no thread is raising it.
    #[inline(always)]
    pub(crate) unsafe fn is_raised(self) -> bool {
        // SAFETY: the caller's conditions.
        self.0.is_some_and(|flag| unsafe { flag.read(0) } != 0)
    }

    /// # Safety
    /// The flag is live, and no thread is reading it. Any number may raise it at once.
    #[inline(always)]
    pub(crate) unsafe fn raise_if(self, condition: bool) {
        if let (Some(flag), true) = (self.0, condition) {
            // SAFETY: the caller's conditions; concurrent stores all write the same word.
            unsafe { crate::device::global::store(flag.address(), 4, [1, 0, 0, 0]) };
        }
    }
}
