// Contractions. Cutting a contracted dim leaves a partial sum.
#include <array>
#include <string>

#include "absl/strings/ascii.h"
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

struct Contraction {
  Dims out;
  Dim inner;
};

// Inputs 0 and 1 as in NumPy's matmul: leading dims broadcast, and a vector has
// no rows or columns of its own.
absl::StatusOr<Contraction> Multiply(const OpCall& call, SignatureBuilder& op,
                                     bool transpose_x, bool transpose_y) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 1));
  RETURN_IF_ERROR(call.CheckMinRank(1, 1));
  const auto batch_of = [&call](int input) {
    return call.ShapeOf(input).first(std::max(call.Rank(input) - 2, 0));
  };
  const Dims batch = op.NewDims(BroadcastShape(batch_of(0), batch_of(1)));
  Dims rows;
  Dims columns;
  if (call.Rank(0) > 1) rows = op.NewDim(call.Size(0, transpose_x ? -1 : -2));
  if (call.Rank(1) > 1)
    columns = op.NewDim(call.Size(1, transpose_y ? -2 : -1));
  const Dim inner =
      op.NewDim(call.Size(0, transpose_x && !rows.empty() ? -2 : -1));
  op.ExpectBroadcast(0, batch, transpose_x ? inner + rows : rows + inner);
  op.ExpectBroadcast(1, batch, transpose_y ? columns + inner : inner + columns);
  const Dims out = batch + rows + columns;
  op.Reduced(inner).Contracts(out + inner);
  return Contraction{out, inner};
}

absl::StatusOr<Signature> Matmul(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const Contraction product,
                   Multiply(call, op, call.attrs.Bool("transpose_x"),
                            call.attrs.Bool("transpose_y")));
  op.Output(product.out, call.Promoted());
  return op.LinearIn({0}).LinearIn({1}).Build();
}

absl::StatusOr<Signature> Bmm(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckRank(0, 3));
  RETURN_IF_ERROR(call.CheckRank(1, 3));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dim columns = op.NewDim(call.Size(1, 2));
  op.Expect(1, {x[0], x[2], columns}).Reduced(x[2]).Contracts(x + columns);
  op.Output(x.With(2, columns), call.Promoted());
  return op.LinearIn({0}).LinearIn({1}).Build();
}

// x times a matrix, plus a bias that must count exactly once. An activation
// needs the finished sum.
absl::StatusOr<Dims> Affine(const OpCall& call, SignatureBuilder& op,
                            bool transpose_x, bool transpose_y,
                            bool activated) {
  RETURN_IF_ERROR(call.CheckRank(1, 2));
  ASSIGN_OR_RETURN(const Contraction product,
                   Multiply(call, op, transpose_x, transpose_y));
  op.Expect(2, product.out[-1]).Follows(2);
  op.Output(product.out, call.Promoted(0, 2));
  if (activated) {
    op.KeepWhole(product.inner);
  } else {
    op.Addend(2).LinearIn({0}).LinearIn({1}).AllOrNothing();
  }
  return product.out;
}

absl::StatusOr<Signature> Linear(const OpCall& call) {
  SignatureBuilder op(call);
  RETURN_IF_ERROR(Affine(call, op, /*transpose_x=*/false,
                         call.attrs.Bool("transpose_weight"),
                         /*activated=*/false)
                      .status());
  return op.Build();
}

absl::StatusOr<Signature> GemmEpilogue(const OpCall& call) {
  SignatureBuilder op(call);
  const bool activated = call.attrs.Str("activation") != "none";
  ASSIGN_OR_RETURN(const Dims out,
                   Affine(call, op, call.attrs.Bool("trans_x"),
                          call.attrs.Bool("trans_y"), activated));
  return op.OutputIf(activated, out, call.Promoted(0, 2)).Build();
}

// Paddle's gradient op takes no bias, which has a value for each column.
absl::StatusOr<TensorSpecs> BiasLikeColumns(const OpCall& call) {
  constexpr int kOutGrad = 3;
  RETURN_IF_ERROR(call.CheckMinRank(kOutGrad, 1));
  return TensorSpecs{
      {.shape = {call.Size(kOutGrad, -1)}, .dtype = call.DTypeOf(kOutGrad)}};
}

// Sums a linear layer's gradients over all rows, onto optional accumulators.
absl::StatusOr<Signature> ParamGradAdd(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 1));
  RETURN_IF_ERROR(call.CheckRank(1, call.Rank(0)));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dim columns = op.NewDim(call.Size(1, -1));
  op.Expect(1, x.With(-1, columns)).Reduced(x.Before(-1)).Independent(x[-1]);
  op.Contracts(x + columns);
  op.Expect(2, {x[-1], columns}).Follows(2).Addend(2);
  op.Expect(3, columns).Follows(3).Addend(3);
  DType dtype = call.Promoted(0, 2);
  if (call.attrs.Bool("multi_precision") &&
      (dtype == DType::kFloat16 || dtype == DType::kBFloat16)) {
    dtype = DType::kFloat32;
  }
  op.Output({x[-1], columns}, dtype);
  return op.OutputIf(call.attrs.Bool("has_bias"), columns, dtype).Build();
}

struct Equation {
  absl::InlinedVector<std::string, 2> inputs = {""};
  std::string output;
};

absl::StatusOr<Equation> ParseEquation(absl::string_view text) {
  const auto error = [text](size_t offset, absl::string_view expected) {
    return Invalid("attrs.equation: got ", Quote(text.substr(offset, 1)),
                   " at column ", offset + 1, " of ", Quote(text),
                   ", but expected ", expected);
  };
  Equation equation;
  std::array<int, 128> uses = {};
  const size_t arrow = std::min(text.find("->"), text.size());
  for (size_t i = 0; i < arrow; ++i) {
    if (absl::ascii_isalpha(text[i])) {
      equation.inputs.back() += text[i];
      ++uses[text[i]];
    } else if (text[i] == ',' && equation.inputs.size() == 1) {
      equation.inputs.emplace_back();
    } else if (text[i] != ' ') {
      return error(i, "one or two operands of letters, then '->'");
    }
  }
  // Without an arrow, the output has the letters that occur once, in order.
  for (int letter = 'A'; arrow == text.size() && letter <= 'z'; ++letter) {
    if (uses[letter] == 1) equation.output += static_cast<char>(letter);
  }
  for (size_t i = arrow + 2; i < text.size(); ++i) {
    if (text[i] == ' ') continue;
    if (!absl::ascii_isalpha(text[i]) || std::exchange(uses[text[i]], 0) == 0) {
      return error(i, "an operand's letter that the output does not have yet");
    }
    equation.output += text[i];
  }
  return equation;
}

absl::StatusOr<Signature> Einsum(const OpCall& call) {
  ASSIGN_OR_RETURN(const Equation equation,
                   ParseEquation(call.attrs.Str("equation")));
  if (std::ssize(equation.inputs) != call.input_count()) {
    return Invalid("inputs: got ", call.input_count(),
                   " operands, but the equation has ", equation.inputs.size());
  }
  SignatureBuilder op(call);
  std::array<std::optional<Dim>, 128> dim_of;
  for (int i = 0; i < call.input_count(); ++i) {
    const std::string& letters = equation.inputs[i];
    RETURN_IF_ERROR(call.CheckRank(i, letters.size()));
    Dims dims;
    for (int axis = 0; axis < call.Rank(i); ++axis) {
      // Size 1 broadcasts between operands, but not along a diagonal.
      const int first = static_cast<int>(letters.find(letters[axis]));
      const int64_t size = call.Size(i, first);
      std::optional<Dim>& dim = dim_of[letters[axis]];
      if (!dim || op.SizeOf(*dim) == 1) dim = op.NewDim(size);
      dims.push_back(size == 1 ? op.NewDim(1) : *dim);
      if (equation.output.find(letters[axis]) == std::string::npos) {
        op.Reduced(*dim);
      }
    }
    op.Expect(i, dims).LinearIn({i});
  }
  Dims out;
  for (const char letter : equation.output) out.push_back(*dim_of[letter]);
  Dims points;
  for (const std::optional<Dim>& dim : dim_of) {
    if (dim) points.push_back(*dim);
  }
  op.Output(out, call.Promoted());
  return op.Contracts(points, call.input_count()).Build();
}

}  // namespace

void AddMatmulRules(RuleRegistry& registry) {
  registry.Add(
      {.op = "matmul",
       .inputs = "x, y",
       .attrs = {Bool("transpose_x", false), Bool("transpose_y", false)},
       .signature = Matmul},
      {});
  registry.Add({.op = "bmm", .inputs = "x, y", .signature = Bmm}, {});
  registry.Add({.op = "einsum",
                .inputs = "x[]",
                .attrs = {Str("equation")},
                .signature = Einsum},
               {});
  registry.Add({.op = "linear_v2",
                .inputs = "input, weight, bias",
                .attrs = {Bool("transpose_weight", false)},
                .signature = Linear},
               {.shape_only = "bias"});
  const AttrSpecs transposes = {Bool("trans_x", false), Bool("trans_y", false)};
  const AttrSpec activation =
      Str("activation", "none").OneOf({"none", "relu", "gelu"});
  registry.Add({.op = "fused_gemm_epilogue",
                .inputs = "x, y, bias",
                .outputs = "out, reserve_space?",
                .attrs = {transposes[0], transposes[1], activation},
                .signature = GemmEpilogue},
               {.inputs = "x, y, bias, out_grad"},
               {.inputs = "x, y, reserve_space?, out_grad",
                .attrs = {{transposes[0], transposes[1],
                           Str("activation", "none")
                               .Or("activation_grad")
                               .OneOf({"none", "relu", "gelu", "relu_grad",
                                       "gelu_grad"})}},
                .recover = BiasLikeColumns});
  registry.Add(
      {.op = "fused_linear_param_grad_add",
       .inputs = "x, dout, dweight?, dbias?",
       .outputs = "dweight_out, dbias_out",
       .attrs = {Bool("multi_precision", true), Bool("has_bias", true)},
       .signature = ParamGradAdd});
  registry.AddAlias("matmul_v2", "matmul",
                    {{"transpose_x", "trans_x"}, {"transpose_y", "trans_y"}});
}

}  // namespace shardplan
