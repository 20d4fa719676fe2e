//! A communicator for watching, or interfering with, what one rank does.

use fusedstep::distributed::Communicator;
use fusedstep::{Stream, ViewMut};

use super::Outcome;

/// The only rank of its group. It calls the function with each view that it should broadcast.
pub struct LoneRank<F>(F);

impl<F: Fn(&Stream, ViewMut<'_, u8>) -> Outcome + Send + Sync + 'static> LoneRank<F> {
    pub fn new(on_broadcast: F) -> Self {
        Self(on_broadcast)
    }
}

impl<F: Fn(&Stream, ViewMut<'_, u8>) -> Outcome + Send + Sync + 'static> Communicator
    for LoneRank<F>
{
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn sum(&self, _: &Stream, _: ViewMut<'_, f32>, _: Option<usize>) -> Outcome {
        Ok(())
    }

    fn broadcast(
        &self,
        stream: &Stream,
        views: &mut dyn Iterator<Item = (usize, ViewMut<'_, u8>)>,
    ) -> Outcome {
        for (_, bytes) in views {
            self.0(stream, bytes)?;
        }
        Ok(())
    }
}
