//! A view of cudarc's slice cannot leave the scope that lent it.

fn escape(stream: &fusedstep::CudarcStream, slice: &cudarc::driver::CudaSlice<f32>) {
    let _view = stream.scope(|scope| scope.view(slice));
}

fn main() {}
