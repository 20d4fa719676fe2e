//! The driver calls that Hopper's kernels need. They are looked up, since older drivers lack them.

use std::ffi::{CStr, c_uint, c_void};
use std::{mem, ptr};

use fusedstep_kernels::abi::{Batch, Matrix, TensorMap};
use fusedstep_kernels::kernel::{Entry, Grid};

use super::driver::{self, Handle, Status};
use crate::Result;

/// From CUDA 12.3 on, a graph can hold a programmatic dependent launch.
const OLDEST_DRIVER: i32 = 12_030;

const ELEMENTS_OF_2_BYTES: c_uint = 1;
const NOT_INTERLEAVED: c_uint = 0;
const SWIZZLE_128_BYTES: c_uint = 3;
const FETCH_256_BYTES: c_uint = 3;
const ZEROS_OUTSIDE: c_uint = 0;
const PROGRAMMATIC_DEPENDENT_LAUNCH: c_uint = 6;

type EncodeTiled = unsafe extern "C" fn(
    map: &mut AlignedMap,
    element: c_uint,
    rank: c_uint,
    address: u64,
    extents: &[u64; 4],
    strides: &[u64; 3],
    box_extents: &[u32; 4],
    element_strides: &[u32; 4],
    interleave: c_uint,
    swizzle: c_uint,
    l2_fetch: c_uint,
    outside: c_uint,
) -> Status;

type LaunchEx = unsafe extern "C" fn(
    config: &LaunchConfig<'_>,
    function: Handle,
    parameters: *mut *const (),
    extra: *mut *mut c_void,
) -> Status;

#[repr(C, align(128))]
struct AlignedMap(TensorMap);

#[repr(C)]
struct LaunchAttribute {
    id: c_uint,
    value: [u64; 8],
}

#[repr(C)]
struct LaunchConfig<'a> {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: Handle,
    attributes: &'a LaunchAttribute,
    attribute_count: c_uint,
}

pub struct Hopper {
    encode_tiled: EncodeTiled,
    launch_ex: LaunchEx,
}

impl Hopper {
    /// `None` for any other GPU, or an older driver.
    pub fn find(capability: (i32, i32), driver_version: i32) -> Option<Self> {
        if capability != (9, 0) || driver_version < OLDEST_DRIVER {
            return None;
        }
        let look_up = |name: &CStr| {
            let mut function = ptr::null_mut();
            // SAFETY: `name` is a C string.
            let status =
                unsafe { driver::cuGetProcAddress(name.as_ptr(), &mut function, OLDEST_DRIVER, 0) };
            Some(function).filter(|function| status.0 == 0 && !function.is_null())
        };
        let (encode, launch) = (look_up(c"cuTensorMapEncodeTiled")?, look_up(c"cuLaunchKernelEx")?);
        // SAFETY: these are the functions' types in the version that was asked for.
        unsafe {
            Some(Self {
                encode_tiled: mem::transmute::<Handle, EncodeTiled>(encode),
                launch_ex: mem::transmute::<Handle, LaunchEx>(launch),
            })
        }
    }

    /// The context must be current.
    pub fn tensor_map(&self, matrix: Matrix, batch: Batch, box_rows: u32) -> Result<TensorMap> {
        let mut map = AlignedMap(TensorMap::UNUSED);
        let Batch { rank, matrices, outer, outer_stride } = batch;
        assert!(rank <= 4, "a tensor map has at most two indices");
        // SAFETY: the arrays are as long as a rank of 4 needs, and the address is not followed.
        unsafe {
            (self.encode_tiled)(
                &mut map,
                ELEMENTS_OF_2_BYTES,
                rank,
                matrix.address,
                &[matrix.columns, matrix.rows, matrices, outer].map(u64::from),
                &[matrix.pitch, matrix.batch_stride, outer_stride],
                &[TensorMap::BOX_COLUMNS, box_rows, 1, 1],
                &[1; 4],
                NOT_INTERLEAVED,
                SWIZZLE_128_BYTES,
                FETCH_256_BYTES,
                ZEROS_OUTSIDE,
            )
        }
        .of("cuTensorMapEncodeTiled")?;
        Ok(map.0)
    }

    /// # Safety
    /// As for `Queue::launch`. `function` is `kernel`'s, whose target is Hopper, and the context is
    /// current.
    pub unsafe fn launch(
        &self,
        (kernel, function): (&Entry, Handle),
        Grid { blocks, threads }: Grid,
        stream: Handle,
        mut args: *const (),
    ) -> Status {
        let dependent =
            LaunchAttribute { id: PROGRAMMATIC_DEPENDENT_LAUNCH, value: [1, 0, 0, 0, 0, 0, 0, 0] };
        let config = LaunchConfig {
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            shared_bytes: kernel.bounds.shared_bytes,
            stream,
            attributes: &dependent,
            attribute_count: 1,
        };
        // SAFETY: the caller's conditions, and such a kernel waits for the earlier one itself.
        unsafe { (self.launch_ex)(&config, function, &mut args, ptr::null_mut()) }
    }
}
