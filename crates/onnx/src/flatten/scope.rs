//! What names mean at one place in a model: values, operator sets, and the attributes of the enclosing function.

use std::ops::RangeInclusive;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use sardonyx_ir::{Error, Result, ensure};

use crate::code::Slot;
use crate::limits::check_nesting;
use crate::proto::{AttributeProto, NodeProto, OperatorSetIdProto};

/// The versions of the standard operator set that Sardonyx knows.
pub const OPSETS: RangeInclusive<i64> = 7..=28;

pub(super) type Attributes<'m> = FxHashMap<&'m str, &'m AttributeProto>;

pub(super) struct Scope<'m, 's> {
    /// `None` for an input of a function that its caller left out.
    values: FxHashMap<&'m str, Option<Slot>>,
    outer: Option<&'s Scope<'m, 's>>,
    opsets: Rc<FxHashMap<&'m str, i64>>,
    arguments: Rc<Attributes<'m>>,
    pub depth: usize,
}

/// The standard domain has two names.
pub(super) fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

pub(super) fn unknown_opset(version: i64) -> Error {
    let (first, last) = (OPSETS.start(), OPSETS.end());
    Error::Unsupported(format!("it uses opset {version}, but only opsets {first} to {last} are supported"))
}

impl<'m> Scope<'m, '_> {
    /// The scope of the main graph or of a function's body, which see no other values.
    pub fn new(imports: &'m [OperatorSetIdProto], arguments: Attributes<'m>, depth: usize) -> Result<Self> {
        check_nesting(depth)?;
        let opsets: FxHashMap<&str, i64> = imports.iter().map(|opset| (domain(&opset.domain), opset.version)).collect();
        if let Some(&version) = opsets.get("").filter(|&version| version > OPSETS.end()) {
            return Err(unknown_opset(version));
        }
        Ok(Self {
            values: FxHashMap::default(),
            outer: None,
            opsets: Rc::new(opsets),
            arguments: Rc::new(arguments),
            depth,
        })
    }

    /// The scope of a subgraph.
    pub fn inner(&self) -> Result<Scope<'m, '_>> {
        let (opsets, arguments, depth) = (self.opsets.clone(), self.arguments.clone(), self.depth + 1);
        check_nesting(depth)?;
        Ok(Scope { values: FxHashMap::default(), outer: Some(self), opsets, arguments, depth })
    }

    pub fn define(&mut self, name: &'m str, slot: Option<Slot>) -> Result<()> {
        let is_new = name.is_empty() || self.values.insert(name, slot).is_none();
        ensure!(is_new, Model, "the value {name:?} is defined twice");
        Ok(())
    }

    /// The slot of a name that this very scope defines.
    pub fn own(&self, name: &str) -> Option<Slot> {
        *self.values.get(name)?
    }

    /// The slot that a name stands for; none for the empty name.
    pub fn find(&self, name: &str) -> Result<Option<Slot>> {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        let found = if name.is_empty() { Some(None) } else { scopes.find_map(|scope| scope.values.get(name).copied()) };
        found
            .ok_or_else(|| Error::Model(format!("the value {name:?} is not defined by any input, initializer or node")))
    }

    /// The version at which a domain is imported.
    pub fn opset(&self, domain: &str) -> Result<i64> {
        let missing = || Error::Model(format!("the model imports no opset for the domain {domain:?}"));
        self.opsets.get(domain).copied().ok_or_else(missing)
    }

    /// A node's attributes, with those of the enclosing function's caller in place of references to them.
    pub fn attributes(&self, node: &'m NodeProto) -> Result<Vec<(&'m str, &'m AttributeProto)>> {
        let resolve = |attribute: &'m AttributeProto| match &attribute.ref_attr_name[..] {
            "" => Some((&attribute.name[..], attribute)),
            reference => Some((&attribute.name[..], *self.arguments.get(reference)?)),
        };
        let mut attributes: Vec<_> = node.attribute.iter().filter_map(resolve).collect();
        attributes.sort_by_key(|attribute| attribute.0);
        match attributes.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(pair) => Err(Error::Model(format!("the attribute {:?} is given twice", pair[0].0))),
            None => Ok(attributes),
        }
    }
}
