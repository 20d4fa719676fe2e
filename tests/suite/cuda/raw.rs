//! The route for any other library, shown with `cust`: addresses and a stream's handle.

use cust::memory::DeviceBuffer;
use cust::stream::StreamFlags;
use fusedstep::{Optimizer, Sgd, Stream, Update, View, ViewMut};

use super::alone;
use super::driver::enter_primary_context;
use crate::support::*;

#[test]
fn custs_buffers_step_on_its_stream_and_on_the_legacy_one() -> Outcome {
    alone(|| {
        enter_primary_context();
        let (device, theirs) =
            (device(), cust::stream::Stream::new(StreamFlags::DEFAULT, None).unwrap());
        // libtorch, and so tch, works on the legacy stream unless it is told otherwise.
        for handle in [theirs.as_inner().cast(), std::ptr::null_mut()] {
            let [weight, grad] = [1.0_f32, 2.0].map(|x| DeviceBuffer::from_slice(&[x; 3]).unwrap());
            // SAFETY: the stream and the buffers are on this GPU, and outlive the wait below.
            let (stream, param, grad_view) = unsafe {
                (
                    Stream::from_raw(&device, handle)?,
                    ViewMut::<f32>::from_raw(
                        &device,
                        weight.as_device_ptr().as_raw(),
                        weight.len(),
                    )?,
                    View::<f32>::from_raw(&device, grad.as_device_ptr().as_raw(), grad.len())?,
                )
            };
            let builder =
                Optimizer::builder(&stream).group("all", Sgd::new(0.25), [("w", param.view())]);
            let mut sgd = builder.build()?;
            sgd.step(&stream, [Update::new(param, grad_view)])?;
            stream.synchronize()?;
            assert_eq!(weight.as_host_vec().unwrap(), [0.5; 3]);
        }
        Ok(())
    })
}
