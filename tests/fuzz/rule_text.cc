// The core's two parsers. An input's first line is read both as a custom rule's
// signature and as an einsum equation. Operands are then made to fit it, so
// that what was parsed is also used; the other bytes choose their sizes.
#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/inference/infer.h"
#include "core/rules/custom_notation.h"
#include "core/rules/rule_book.h"
#include "tests/fuzz/target.h"

namespace shardplan::fuzz {
namespace {

// Decisions taken from bytes. Past their end, each is the first and plainest.
class Choices {
 public:
  explicit Choices(absl::string_view bytes) : bytes_(bytes) {}

  int Below(int count) {
    return next_ < bytes_.size() ? static_cast<uint8_t>(bytes_[next_++]) % count
                                 : 0;
  }
  bool OneIn(int count) { return Below(count) == count - 1; }
  int64_t Size() {
    constexpr int64_t kSizes[] = {4,
                                  2,
                                  3,
                                  6,
                                  4,
                                  2,
                                  1,
                                  1,
                                  12,
                                  0,
                                  kUnknownSize,
                                  int64_t{1} << 31,
                                  int64_t{1} << 62};
    return kSizes[Below(std::size(kSizes))];
  }

 private:
  absl::string_view bytes_;
  size_t next_ = 0;
};

const ProcessMesh& Mesh() {
  static const ProcessMesh kMesh = ProcessMesh::Create({2, 3}).value();
  return kMesh;
}

TensorSpec PlaceSomehow(const Shape& shape, Choices& choices) {
  TensorSpec tensor = {.shape = shape};
  tensor.dist_attr.cuts.resize(shape.size());
  for (int mesh_dim = 0; mesh_dim < Mesh().rank(); ++mesh_dim) {
    const int place = choices.Below(tensor.rank() + 2);
    if (place < tensor.rank()) tensor.dist_attr.cuts[place].push_back(mesh_dim);
    if (place > tensor.rank()) {
      tensor.dist_attr.partials.Add(mesh_dim, Reduce::kSum);
    }
  }
  return tensor;
}

// A refusal is short and plain, whatever text it quotes.
bool Accepted(const absl::Status& status) {
  constexpr size_t kMaxMessageBytes = 2048;
  REQUIRE(status.ok() || absl::IsInvalidArgument(status));
  REQUIRE(status.message().size() < kMaxMessageBytes);
  REQUIRE(std::ranges::all_of(status.message(), absl::ascii_isprint));
  return status.ok();
}

bool IsValid(const TensorSpec& tensor) { return CheckShape(tensor.shape).ok(); }

// The parts of `text` that carry meaning, apart from how names are grouped.
std::string Bare(std::string text) {
  std::erase_if(text, [](char c) {
    return absl::ascii_isspace(c) || c == '(' || c == ')';
  });
  return text;
}

std::string Spell(const Notation& notation) {
  const auto spell = [&](std::string* out, const Notation::Tensor& tensor) {
    absl::StrAppend(out, tensor.has_ellipsis ? kEllipsis : "");
    for (const Notation::FactorList& dim : tensor.dims) {
      out->append(dim.empty() ? " 1" : " (");
      for (const int f : dim) absl::StrAppend(out, " ", notation.names[f]);
      out->append(dim.empty() ? "" : ")");
    }
  };
  return absl::StrCat(absl::StrJoin(notation.inputs, ",", spell), "->",
                      absl::StrJoin(notation.outputs, ",", spell));
}

// A call of a custom rule, and the shapes that it must give.
struct CustomCall {
  CustomCall(absl::string_view signature, const Notation& notation,
             Choices& choices)
      : rule{.op = "op", .signature = signature} {
    Shape sizes;
    for (const std::string& name : notation.names) {
      sizes.push_back(choices.Size());
      if (!choices.OneIn(3)) rule.sizes.emplace_back(name, sizes.back());
      if (choices.OneIn(5)) rule.whole.push_back(name);
      if (choices.OneIn(2)) rule.summed.push_back(name);
    }
    Shape leading(choices.Below(3));
    for (int64_t& size : leading) size = choices.Size();
    const auto make = [&](const Notation::Tensor& tensor) {
      Shape shape = tensor.has_ellipsis ? leading : Shape();
      for (const Notation::FactorList& dim : tensor.dims) {
        int64_t& size = shape.emplace_back(1);
        for (const int f : dim) size = MultiplySizes(size, sizes[f]);
      }
      return PlaceSomehow(shape, choices);
    };
    for (const auto& input : notation.inputs) inputs.push_back(make(input));
    for (const auto& output : notation.outputs) outputs.push_back(make(output));
    all_positive = std::ranges::all_of(sizes, [](int64_t n) { return n > 0; });
    all_stated = rule.sizes.size() == sizes.size();
  }

  CustomRuleText rule;
  TensorSpecs inputs;
  TensorSpecs outputs;
  bool all_positive;
  bool all_stated;
};

bool SameShapes(const TensorSpecs& a, const TensorSpecs& b) {
  return std::ranges::equal(a, b, {}, &TensorSpec::shape, &TensorSpec::shape);
}

void CheckWholeFactorsAreUncut(const Notation& notation, const CustomCall& call,
                               const Answer& answer) {
  for (size_t i = 0; i < notation.inputs.size(); ++i) {
    const auto& dims = notation.inputs[i].dims;
    const auto cuts =
        absl::MakeConstSpan(answer.inputs[i].dist_attr.cuts).last(dims.size());
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      const auto is_whole = [&](int f) {
        return std::ranges::count(call.rule.whole, notation.names[f]) > 0;
      };
      REQUIRE(cuts[dim].empty() || !std::ranges::all_of(dims[dim], is_whole));
    }
  }
}

// Takes an accepted call in reverse, through its gradient, and to a search.
void UseFurther(const CustomCall& call, RuleBook& rules, Choices& choices) {
  const Rule& rule = *rules.Find("op").value();
  OpQuery query = {.inputs = call.inputs};
  if (choices.OneIn(3)) {
    const Stop at_first_poll([] { return absl::InvalidArgumentError("long"); });
    const Pricing pricing = {
        Cluster::Create(Mesh()).value(), {}, at_first_poll};
    Accepted(InferPriced(rule, Mesh(), query, Policy::kCheapest,
                         /*explain=*/true, pricing)
                 .status());
  }
  const auto reverse = Infer(rule, Mesh(),
                             {.inputs = call.inputs,
                              .outputs = call.outputs,
                              .direction = Direction::kReverse});
  REQUIRE(Accepted(reverse.status()) || !call.all_positive);
  query.inputs.insert(query.inputs.end(), call.outputs.begin(),
                      call.outputs.end());
  const auto gradient = Infer(*rules.Find("op_grad").value(), Mesh(), query);
  if (Accepted(gradient.status()) && call.all_positive) {
    REQUIRE(SameShapes(gradient->outputs, call.inputs));
  }
}

bool RunSignature(absl::string_view text, Choices choices) {
  const absl::StatusOr<Notation> notation = ParseNotation(text);
  if (!Accepted(notation.status())) return false;
  const std::string spelt = Spell(*notation);
  REQUIRE(Bare(spelt) == Bare(std::string(text)));
  REQUIRE(std::ssize(spelt) > kMaxSignatureBytes.value ||
          Spell(ParseNotation(spelt).value()) == spelt);

  const CustomCall call(text, *notation, choices);
  if (!std::ranges::all_of(call.inputs, IsValid)) return false;
  RuleBook rules(BuiltinRules());
  if (!Accepted(rules.AddCustomRule(call.rule))) return false;
  const auto answer =
      Infer(*rules.Find("op").value(), Mesh(), {.inputs = call.inputs});
  const bool outputs_valid = std::ranges::all_of(call.outputs, IsValid);
  if (!Accepted(answer.status())) {
    REQUIRE(!(call.all_positive && call.all_stated && outputs_valid));
    return false;
  }
  REQUIRE(std::ranges::all_of(answer->outputs, IsValid));
  REQUIRE(!call.all_positive || SameShapes(answer->outputs, call.outputs));
  CheckWholeFactorsAreUncut(*notation, call, *answer);
  if (outputs_valid) UseFurther(call, rules, choices);
  return true;
}

bool RunEquation(absl::string_view text, Choices choices) {
  std::array<std::optional<int64_t>, 256> size_of;
  const auto shape_of = [&](absl::string_view letters) {
    Shape shape;
    for (const unsigned char letter : letters) {
      if (!absl::ascii_isalpha(letter)) continue;
      if (!size_of[letter]) size_of[letter] = choices.Size();
      shape.push_back(*size_of[letter]);
    }
    return shape;
  };
  const std::pair<absl::string_view, absl::string_view> sides =
      absl::StrSplit(text, "->");
  OpQuery query = {.attrs = {{"equation", text}}};
  for (const absl::string_view letters : absl::StrSplit(sides.first, ',')) {
    query.inputs.push_back(PlaceSomehow(shape_of(letters), choices));
  }
  if (!std::ranges::all_of(query.inputs, IsValid)) return false;
  const auto answer = Infer(*BuiltinRules().Find("einsum"), Mesh(), query);
  if (!Accepted(answer.status())) return false;
  REQUIRE(!absl::StrContains(text, "->") ||
          answer->outputs[0].shape == shape_of(sides.second));
  OpQuery backward = query;
  backward.inputs.push_back(answer->outputs[0]);
  const auto gradient =
      Infer(*BuiltinRules().Find("einsum_grad"), Mesh(), backward);
  REQUIRE(gradient.ok() && SameShapes(gradient->outputs, query.inputs));
  return true;
}

bool Run(absl::string_view input) {
  const std::pair<absl::string_view, absl::string_view> lines =
      absl::StrSplit(input, absl::MaxSplits('\n', 1));
  const bool is_signature = RunSignature(lines.first, Choices(lines.second));
  return RunEquation(lines.first, Choices(lines.second)) || is_signature;
}

Texts Seeds() {
  Texts seeds;
  for (const char* text :
       {"... m k, ... k n -> ... m n", "... k, k (h d) -> ... h d", "->",
        "(a b) c, b -> (c a) b, a", "a a 1 -> (a a) z_9", "..., -> ,...",
        "bsh,hnd->bsnd", "ij, jK", "iij,k->kj", "ii", ","}) {
    seeds.push_back(absl::StrCat(text, "\n", std::string(32, '\0')));
  }
  return seeds;
}

Texts Words() { return {"...", "->", ", ", " 1 ", "(a b)", " (", ") ", " c "}; }

}  // namespace

const Target kRuleText = {Run, Seeds, Words};

}  // namespace shardplan::fuzz
