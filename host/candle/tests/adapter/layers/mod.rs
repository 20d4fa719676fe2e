//! The layers, each against candle's own slow form.

mod attention;
mod blocks;
mod compare;
mod element_wise;
mod graphs;
mod loading;
mod losses;
mod matrices;
mod norms;
mod refusals;
