//! The syntax tree, with every name resolved.
//!
//! Each variable has one slot for the whole evaluation. That is enough because routines are not
//! values: one can only be called while the variables that it sees are alive, and a recursive call
//! saves its own slots. Runs of operators, indices and branches are lists, so a tree is only as deep
//! as its source is nested.

use crate::Signature;
use msccl_compiler::{Protocol, Span};
use std::ops::Range;

#[derive(Debug)]
pub struct Tree {
    /// The top-level `let`s of every file, imports first.
    pub constants: Vec<Statement>,
    pub main: Definition,
    /// The algorithms of imported files.
    pub imported: Vec<(Signature, Definition)>,
    pub routines: Vec<Routine>,
    /// The name of each slot.
    pub variables: Vec<String>,
}

/// An algorithm.
#[derive(Debug, Default)]
pub struct Definition {
    pub parameters: Vec<Parameter>,
    pub body: Vec<Statement>,
    /// Its first line.
    pub span: Span,
}

/// `algorithm(from, to, parameter = value, ...)`
#[derive(Debug)]
pub struct Composition {
    /// Its index among the imported ones.
    pub algorithm: usize,
    pub from: Expression,
    pub to: Expression,
    pub values: Vec<(String, Expression)>,
}

impl Composition {
    /// The parameters that follow from the number of ranks in the call, unless it sets them.
    pub const SIZES: [&str; 3] = ["ranks", "nodes", "gpus"];
}

pub type Variable = usize;
pub const INPUT: Variable = 0;
pub const OUTPUT: Variable = 1;

#[derive(Debug)]
pub struct Parameter {
    pub variable: Variable,
    pub default: Option<Expression>,
    pub span: Span,
}

/// A function or a procedure.
#[derive(Debug)]
pub struct Routine {
    /// Its parameters, then everything that it defines.
    pub variables: Range<Variable>,
    pub body: Body,
}

#[derive(Debug)]
pub enum Body {
    Function(Expression),
    Procedure(Vec<Statement>),
}

#[derive(Debug)]
pub struct Statement {
    pub kind: StatementKind,
    pub span: Span,
}

#[derive(Debug)]
pub enum StatementKind {
    Let(Variable, Expression),
    For(Vec<Clause>, Vec<Statement>),
    /// Runs the body of the first condition that holds, or else the last body.
    If(Vec<(Expression, Vec<Statement>)>, Vec<Statement>),
    Call(usize, Vec<Expression>),
    Compose(Box<Composition>),
    Assign {
        destination: Expression,
        accumulate: bool,
        source: Expression,
    },
    Ensure {
        place: Expression,
        sum: Expression,
    },
    Require(Expression, Vec<Text>),
    Print(Vec<Text>),
    Scratch(Variable, Vec<Expression>),
    /// The variable takes the value too.
    Dimension(Dimension, Variable, Expression),
    /// `chunks input -> output`
    UnequalChunks(Expression, Expression),
    Protocol(Protocol),
    Sizes(Expression),
    Stages(Expression),
    Hint(Hint, Expression),
}

/// A number that the buffers' sizes depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    Ranks,
    Chunks,
    Root,
}

impl Dimension {
    pub const ALL: [Self; 3] = [Self::Ranks, Self::Chunks, Self::Root];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ranks => "ranks",
            Self::Chunks => "chunks",
            Self::Root => "root",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Hint {
    Channel,
    Block,
    Instances,
}

/// A piece of the message of a `require` or `print`.
#[derive(Debug)]
pub enum Text {
    Plain(String),
    Value(Expression),
}

/// `variable in over if filter`
#[derive(Debug)]
pub struct Clause {
    pub variable: Variable,
    pub over: Expression,
    pub filter: Option<Expression>,
}

#[derive(Debug)]
pub struct Expression {
    pub kind: ExpressionKind,
    pub span: Span,
}

#[derive(Debug)]
pub enum ExpressionKind {
    Number(i64),
    Variable(Variable),
    Prefix(Prefix, Box<Expression>),
    /// Applies the operators from left to right.
    Operations(Box<Expression>, Vec<(Operator, Expression)>),
    /// The value beside the first condition that holds, or else the last value.
    Choice(Vec<(Expression, Expression)>, Box<Expression>),
    Range {
        start: Option<Box<Expression>>,
        end: Option<Box<Expression>>,
        inclusive: bool,
        /// With one, the value is a list.
        stride: Option<Box<Expression>>,
    },
    /// `item in collection`
    Membership {
        item: Box<Expression>,
        collection: Box<Expression>,
        negated: bool,
    },
    Index(Box<Expression>, Vec<Expression>),
    List(Vec<Expression>),
    Comprehension(Box<Expression>, Vec<Clause>),
    Call(usize, Vec<Expression>),
    Intrinsic(Intrinsic, Box<Expression>),
}

#[derive(Clone, Copy, Debug)]
pub enum Prefix {
    Negate,
    Complement,
    Not,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Or,
    And,
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
    BitOr,
    BitXor,
    BitAnd,
    ShiftLeft,
    ShiftRight,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Power,
}

/// A function that the language provides. Each takes one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intrinsic {
    Abs,
    CeilLog2,
    Len,
    Log2,
    Max,
    Min,
    Popcount,
    Reverse,
    Sum,
}

impl Intrinsic {
    pub const NAMES: [(&str, Self); 9] = [
        ("abs", Self::Abs),
        ("ceil_log2", Self::CeilLog2),
        ("len", Self::Len),
        ("log2", Self::Log2),
        ("max", Self::Max),
        ("min", Self::Min),
        ("popcount", Self::Popcount),
        ("reverse", Self::Reverse),
        ("sum", Self::Sum),
    ];

    /// Whether several arguments stand for a list of them.
    pub fn folds(self) -> bool {
        matches!(self, Self::Max | Self::Min | Self::Sum)
    }
}
