//! A GPU's primary context, and the kernels compiled for it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString, OsStr};
use std::sync::{Mutex, PoisonError};
use std::{env, ptr};

use cust::context::ContextHandle;
use cust::device::DeviceAttribute::{
    ComputeCapabilityMajor, ComputeCapabilityMinor, L2CacheSize, MaxSharedMemoryPerMultiprocessor,
    MultiprocessorCount,
};
use cust::error::CudaError;
use cust::module::Module;
use fusedstep_kernels::kernel::Entry;

use super::current::Current;
use super::driver::{self, Handle, Status, call};
use super::hopper::Hopper;
use super::in_flight::InFlight;
use super::staging::Staging;
use crate::backend::Abilities;
use crate::{Error, Result};

/// CUDA 11.4 has every call that `cust` declares, and reads our PTX.
const OLDEST_DRIVER: i32 = 11_040;
const OLDEST_COMPUTE_MAJOR: i32 = 8;

/// The environment variable that turns off Hopper's kernels.
const PORTABLE: &str = "FUSEDSTEP_PORTABLE";

#[derive(Default)]
struct Loaded {
    modules: HashMap<&'static str, Module>,
    functions: HashMap<&'static str, Handle>,
}

/// A process has one for each GPU that it has opened, and never closes it. So a kernel is compiled
/// once however many `Device`s come and go, and no module is unloaded while a kernel of it runs.
pub struct Context {
    pub name: String,
    pub abilities: Abilities,
    pub hopper: Option<Hopper>,
    pub staging: Staging,
    pub in_flight: InFlight,
    loaded: Mutex<Loaded>,
    primary: cust::context::Context,
}

// SAFETY: the raw handles belong to the driver, which is thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above, and all that changes is behind a mutex.
unsafe impl Sync for Context {}

fn from_cust(call: &'static str) -> impl Fn(CudaError) -> Error {
    move |error| Status(error as i32).error(call, error.to_string())
}

fn check_driver(version: i32) -> Result<()> {
    let dotted = |version: i32| format!("{}.{}", version / 1000, version % 1000 / 10);
    if version < OLDEST_DRIVER {
        return Err(Error::DriverTooOld { found: dotted(version), needed: dotted(OLDEST_DRIVER) });
    }
    Ok(())
}

fn check_gpu(name: &str, major: i32, minor: i32) -> Result<()> {
    if major < OLDEST_COMPUTE_MAJOR {
        return Err(Error::GpuTooOld { name: name.into(), major, minor });
    }
    Ok(())
}

/// What the value of [`PORTABLE`] says, or why it is refused.
fn is_portable(value: Option<&OsStr>) -> Result<bool, String> {
    match value {
        None => Ok(false),
        Some(value) if value == "0" || value == "1" => Ok(value == "1"),
        Some(value) => Err(format!("{PORTABLE} is {value:?}; set it to 0 or 1")),
    }
}

impl Context {
    /// The GPU's context, which the first call opens.
    pub fn get(ordinal: u32) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<u32, &'static Context>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = open.get(&ordinal) {
            return Ok(context);
        }
        let context: &'static Self = Box::leak(Box::new(Self::open(ordinal)?));
        open.insert(ordinal, context);
        Ok(context)
    }

    fn open(ordinal: u32) -> Result<Self> {
        let no_gpu = |reason| Error::NoGpu { ordinal, reason };
        let unusable = |error| no_gpu(format!("{error}; check that `nvidia-smi` lists it"));
        let (mut version, mut count) = (0, 0);
        call!(cuInit(0)).map_err(unusable)?;
        call!(cuDriverGetVersion(&mut version))?;
        check_driver(version)?;
        call!(cuDeviceGetCount(&mut count))?;
        if i64::from(ordinal) >= i64::from(count) {
            return Err(no_gpu(format!("the driver lists {count}; choose a lower ordinal")));
        }

        let device = cust::device::Device::get_device(ordinal).map_err(from_cust("cuDeviceGet"))?;
        let name =
            format!("GPU {ordinal} ({})", device.name().map_err(from_cust("cuDeviceGetName"))?);
        let attribute =
            |which| device.get_attribute(which).map_err(from_cust("cuDeviceGetAttribute"));
        let (major, minor) =
            (attribute(ComputeCapabilityMajor)?, attribute(ComputeCapabilityMinor)?);
        check_gpu(&name, major, minor)?;
        let is_portable = is_portable(env::var_os(PORTABLE).as_deref()).map_err(no_gpu)?;
        let hopper = Hopper::find((major, minor), version).filter(|_| !is_portable);
        // `cust` does not know this attribute.
        let (mut cooperative, which) = (0, driver::DEVICE_COOPERATIVE_LAUNCH);
        call!(cuDeviceGetAttribute(&mut cooperative, which, device.as_raw()))?;
        let abilities = Abilities {
            multiprocessors: attribute(MultiprocessorCount)?.max(1) as u32,
            l2_bytes: attribute(L2CacheSize)? as usize,
            shared_bytes_per_multiprocessor: attribute(MaxSharedMemoryPerMultiprocessor)? as u32,
            cooperative: cooperative != 0,
            hopper: hopper.is_some(),
        };

        // Starting a context can fail with codes that `cust` does not know, so start it first.
        let mut raw = ptr::null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut raw, device.as_raw())).map_err(unusable)?;
        // SAFETY: `raw` is retained until after the guard, which undoes `cust`'s change of context.
        let opened = unsafe { Current::enter(raw) }.and_then(|current| {
            let primary = cust::context::Context::new(device);
            Ok((primary.map_err(from_cust("cuDevicePrimaryCtxRetain"))?, Staging::new(&current)?))
        });
        // SAFETY: releases the reference taken above.
        unsafe { call!(cuDevicePrimaryCtxRelease_v2(device.as_raw())) }?;
        let ((primary, staging), (in_flight, loaded)) = (opened?, Default::default());
        Ok(Self { name, abilities, hopper, staging, in_flight, loaded, primary })
    }

    pub fn raw(&self) -> Handle {
        self.primary.get_inner().cast()
    }

    /// Makes this context current until the guard drops.
    pub fn enter(&self) -> Result<Current> {
        // SAFETY: the context is never released.
        unsafe { Current::enter(self.raw()) }
    }

    /// The kernel's handle, compiling its module on first use. The context must be current.
    pub fn function(&self, _: &Current, kernel: &'static Entry) -> Result<Handle> {
        let loaded = &mut *self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&function) = loaded.functions.get(kernel.name) {
            return Ok(function);
        }
        if !loaded.modules.contains_key(kernel.module) {
            loaded.modules.insert(kernel.module, compile(kernel.ptx)?);
        }
        let function = loaded.modules[kernel.module].get_function(kernel.name);
        let function = function.map_err(from_cust("cuModuleGetFunction"))?.to_raw().cast();
        // A kernel gets more than 48 KiB only if it asks.
        let (attribute, bytes) = (driver::FUNCTION_MAX_SHARED_BYTES, kernel.bounds.shared_bytes);
        // SAFETY: the function was just found in a live module.
        unsafe { call!(cuFuncSetAttribute(function, attribute, bytes)) }?;
        loaded.functions.insert(kernel.name, function);
        Ok(function)
    }
}

fn compile(ptx: &str) -> Result<Module> {
    let ptx = CString::new(ptx).unwrap_or_default();
    Module::from_ptx_cstr(&ptx, &[]).map_err(|error| {
        compiler_error(&ptx).unwrap_or_else(|| from_cust("cuModuleLoadDataEx")(error))
    })
}

/// Compiles again, for the real error code and the log, both of which `cust` drops.
fn compiler_error(ptx: &CStr) -> Option<Error> {
    let mut log = [0_u8; 4096];
    let mut options = [driver::JIT_ERROR_LOG_BUFFER, driver::JIT_ERROR_LOG_BUFFER_SIZE];
    let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
    let mut module = ptr::null_mut();
    // SAFETY: two options with two values, of which the buffer outlives the call.
    let status = unsafe {
        driver::cuModuleLoadDataEx(
            &mut module,
            ptx.as_ptr(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr(),
        )
    };
    if status.0 == 0 {
        // SAFETY: the module was just loaded, and nothing uses it.
        let _ = unsafe { driver::cuModuleUnload(module) };
        return None;
    }
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
    Some(
        status.error("cuModuleLoadDataEx", format!("the driver cannot compile the kernels. {log}")),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_drivers_and_gpus_are_refused_with_the_remedy() {
        assert!(check_driver(11_040).is_ok() && check_gpu("A100", 8, 0).is_ok());
        let driver = check_driver(11_020).unwrap_err().to_string();
        assert!(driver.contains("CUDA 11.2") && driver.contains("11.4 or later"), "{driver}");
        let gpu = check_gpu("T4", 7, 5).unwrap_err().to_string();
        assert!(gpu.contains("T4") && gpu.contains("7.5") && gpu.contains("8.0 or later"), "{gpu}");
    }

    #[test]
    fn the_portable_variable_is_0_or_1() {
        let read = |value: &str| is_portable(Some(value.as_ref()));
        assert_eq!([is_portable(None), read("0"), read("1")], [Ok(false), Ok(false), Ok(true)]);
        assert_eq!(read("no"), Err("FUSEDSTEP_PORTABLE is \"no\"; set it to 0 or 1".into()));
    }
}
