//! The plans of one entry, with their guards in a form that finds the plan for new sizes quickly.

use std::sync::Arc;

use sardonyx_ir::{Evaluation, Line, Worksheet, WorksheetBuilder};

use super::plan::Plan;

/// An entry's plans ask much the same questions, so they share one worksheet.
#[derive(Default)]
pub(super) struct Menu {
    /// Oldest first: while a plan is kept, no newer one takes its runs and changes their bits.
    pub plans: Vec<Arc<Plan>>,
    worksheet: Worksheet,
    /// For each plan, its [`Plan::entry_guards`].
    guards: Vec<Vec<Line>>,
}

impl Menu {
    pub fn new(plans: Vec<Arc<Plan>>) -> Self {
        let mut builder = WorksheetBuilder::default();
        let guards =
            plans.iter().map(|plan| plan.entry_guards().iter().map(|&guard| builder.guard(guard)).collect()).collect();
        Self { plans, worksheet: builder.finish(), guards }
    }

    /// The plans whose entry guards hold for these symbols.
    pub fn candidates(&self, symbols: &[i64]) -> impl Iterator<Item = &Arc<Plan>> {
        let mut evaluation = Evaluation::default();
        self.plans.iter().zip(&self.guards).filter_map(move |(plan, guards)| {
            guards.iter().all(|&guard| self.worksheet.value(guard, &mut evaluation, symbols) == 1).then_some(plan)
        })
    }
}
