//! The stateless operations.

mod axpby;
mod clip;
mod cross_entropy;
mod lamb_stages;
mod missing;
mod norm;
mod pointwise_loss;
mod refusals;
mod scale;
mod step;
mod step_list;
mod update_scale;
mod zero;
