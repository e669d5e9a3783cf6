#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cli/notation.h"
#include "client/cli/quantity.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

using Partial = v1::TensorDistAttr::Partial;

bool IsDigit(char c) { return absl::ascii_isdigit(c); }

// Letters of any script count.
bool IsNameCharacter(char c) {
  return absl::ascii_isalnum(c) || c == '_' || !absl::ascii_isascii(c);
}

// Reads an argument left to right, skipping spaces between tokens.
class Cursor {
 public:
  explicit Cursor(absl::string_view text) : text_(text) { Skip(0); }

  size_t offset() const { return offset_; }
  bool AtEnd() const { return offset_ == text_.size(); }
  bool AtDigit() const { return !AtEnd() && IsDigit(text_[offset_]); }

  bool Take(absl::string_view token) {
    if (!absl::StartsWith(text_.substr(offset_), token)) return false;
    Skip(token.size());
    return true;
  }

  // Empty if no name is next.
  absl::string_view TakeName() {
    return AtDigit() ? "" : TakeWhile(IsNameCharacter);
  }

  absl::StatusOr<int64_t> TakeNumber(absl::string_view expected) {
    if (!AtDigit()) return Expected(expected);
    const size_t start = offset_;
    int64_t number = 0;
    if (!absl::SimpleAtoi(TakeWhile(IsDigit), &number)) {
      return ErrorAt(start, "the number does not fit in 64 bits");
    }
    return number;
  }

  absl::Status ErrorAt(size_t offset, absl::string_view message) const {
    return At(ArgumentPosition(text_, offset),
              absl::InvalidArgumentError(message));
  }

  absl::Status Expected(absl::string_view what) const {
    return ErrorAt(offset_, absl::StrCat("expected ", what));
  }

 private:
  absl::string_view TakeWhile(bool (*accepts)(char)) {
    const absl::string_view rest = text_.substr(offset_);
    const size_t bytes =
        std::find_if_not(rest.begin(), rest.end(), accepts) - rest.begin();
    Skip(bytes);
    return rest.substr(0, bytes);
  }

  void Skip(size_t bytes) {
    offset_ =
        std::min(text_.find_first_not_of(' ', offset_ + bytes), text_.size());
  }

  absl::string_view text_;
  size_t offset_ = 0;
};

absl::StatusOr<int32_t> TakeMeshDim(Cursor& in, const v1::ProcessMesh& mesh) {
  const size_t start = in.offset();
  if (in.AtDigit()) {
    ASSIGN_OR_RETURN(const int64_t index, in.TakeNumber("a mesh dim"));
    if (index < mesh.shape_size()) return static_cast<int32_t>(index);
    return in.ErrorAt(
        start, absl::StrCat("got mesh dim ", index, ", but the last of ",
                            FormatMesh(mesh), " is ", mesh.shape_size() - 1));
  }
  const absl::string_view name = in.TakeName();
  if (name.empty()) return in.Expected("a mesh dim's name or index");
  for (int32_t dim = 0; dim < mesh.dim_names_size(); ++dim) {
    if (mesh.dim_names(dim) == name) return dim;
  }
  return in.ErrorAt(start, absl::StrCat("the mesh ", FormatMesh(mesh),
                                        " has no dim named ", name));
}

void TakeDtype(Cursor& in, v1::TensorSpec& tensor) {
  Cursor ahead = in;
  const absl::string_view dtype = ahead.TakeName();
  if (dtype.empty() || !ahead.Take(":")) return;
  tensor.set_dtype(std::string{dtype});
  in = ahead;
}

absl::Status TakeShape(Cursor& in, v1::TensorSpec& tensor) {
  if (in.Take("scalar")) return absl::OkStatus();
  absl::string_view expected =
      "a tensor, such as 64x128[dp,-], int64:?x8, scalar or absent";
  do {
    int64_t size = -1;
    if (!in.Take("?")) {
      ASSIGN_OR_RETURN(size, in.TakeNumber(expected));
    }
    tensor.add_shape(size);
    expected = "a size, or ? for an unknown one";
  } while (in.Take("x"));
  return absl::OkStatus();
}

absl::Status TakeCuts(Cursor& in, const v1::ProcessMesh& mesh,
                      v1::TensorSpec& tensor) {
  const size_t start = in.offset();
  if (!in.Take("[")) return absl::OkStatus();
  auto& mapping = *tensor.mutable_dist_attr()->mutable_multi_dims_mapping();
  while (!in.Take("]")) {
    if (!mapping.empty() && !in.Take(",")) return in.Expected("',' or ']'");
    v1::TensorDistAttr::MeshDims& cuts = *mapping.Add();
    if (in.Take("-1") || in.Take("-")) continue;
    do {
      ASSIGN_OR_RETURN(const int32_t dim, TakeMeshDim(in, mesh));
      cuts.add_mesh_dims(dim);
    } while (in.Take("+"));
  }
  if (mapping.size() == tensor.shape_size()) return absl::OkStatus();
  return in.ErrorAt(start,
                    absl::StrCat("expected one entry per dim: the shape has ",
                                 tensor.shape_size(), ", the brackets have ",
                                 mapping.size()));
}

absl::Status TakePartial(Cursor& in, const v1::ProcessMesh& mesh,
                         v1::TensorSpec& tensor) {
  const size_t start = in.offset();
  Partial::Reduce reduce = Partial::REDUCE_UNSPECIFIED;
  Partial::Reduce_Parse(absl::AsciiStrToUpper(in.TakeName()), &reduce);
  if (reduce == Partial::REDUCE_UNSPECIFIED) {
    return in.ErrorAt(start,
                      "expected the end, or a partial such as sum(tp): one of "
                      "sum, avg, max, min, prod, any, all");
  }
  if (!in.Take("(")) return in.Expected("'('");
  do {
    ASSIGN_OR_RETURN(const int32_t dim, TakeMeshDim(in, mesh));
    Partial& partial = *tensor.mutable_dist_attr()->add_partial();
    partial.set_mesh_dim(dim);
    partial.set_reduce(reduce);
  } while (in.Take(","));
  return in.Take(")") ? absl::OkStatus() : in.Expected("',' or ')'");
}

absl::Status TakePlacement(Cursor& in, const v1::ProcessMesh& mesh,
                           v1::TensorSpec& tensor) {
  RETURN_IF_ERROR(TakeCuts(in, mesh, tensor));
  while (!in.AtEnd()) RETURN_IF_ERROR(TakePartial(in, mesh, tensor));
  return absl::OkStatus();
}

absl::string_view DtypeOf(const v1::TensorSpec& tensor) {
  if (tensor.dtype().empty()) return "float32";
  return tensor.dtype();
}

}  // namespace

bool IsName(absl::string_view word) {
  return !word.empty() && !IsDigit(word[0]) &&
         std::all_of(word.begin(), word.end(), IsNameCharacter) &&
         PrintablePrefixBytes(word) == word.size();
}

std::string ArgumentPosition(absl::string_view text, size_t offset) {
  return absl::StrCat("'", text, "', column ",
                      Columns(text.substr(0, offset)) + 1);
}

absl::StatusOr<v1::ProcessMesh> ParseMesh(absl::string_view text) {
  Cursor in(text);
  v1::ProcessMesh mesh;
  const bool named = !in.AtDigit();
  do {
    if (named) {
      const absl::string_view name = in.TakeName();
      if (name.empty()) return in.Expected("a mesh like dp=4,tp=8 or 4x8");
      if (!in.Take("=")) return in.Expected("'=' and a size");
      mesh.add_dim_names(std::string{name});
    }
    ASSIGN_OR_RETURN(const int64_t size, in.TakeNumber("a size"));
    mesh.add_shape(size);
  } while (in.Take(named ? "," : "x"));
  if (in.AtEnd()) return mesh;
  return in.Expected(named ? "',' or the end" : "'x' or the end");
}

absl::StatusOr<v1::TensorSpec> ParseTensor(absl::string_view text,
                                           const v1::ProcessMesh& mesh) {
  Cursor in(text);
  v1::TensorSpec tensor;
  if (in.Take("absent")) {
    if (!in.AtEnd()) return in.Expected("nothing after absent");
    tensor.set_absent(true);
    return tensor;
  }
  TakeDtype(in, tensor);
  RETURN_IF_ERROR(TakeShape(in, tensor));
  RETURN_IF_ERROR(TakePlacement(in, mesh, tensor));
  return tensor;
}

absl::StatusOr<v1::TensorDistAttr> ParsePlacement(absl::string_view text,
                                                  const v1::TensorSpec& tensor,
                                                  const v1::ProcessMesh& mesh) {
  Cursor in(text);
  if (in.AtEnd()) return in.Expected("a placement, such as [-,dp] or sum(tp)");
  v1::TensorSpec placed;
  TakeDtype(in, placed);
  if (!placed.dtype().empty() && placed.dtype() != DtypeOf(tensor)) {
    return in.ErrorAt(0,
                      absl::StrCat("got the dtype ", placed.dtype(),
                                   ", but the tensor's is ", DtypeOf(tensor)));
  }
  if (Cursor ahead = in; in.AtDigit() || ahead.Take("scalar")) {
    RETURN_IF_ERROR(TakeShape(in, placed));
    if (!absl::c_equal(placed.shape(), tensor.shape())) {
      return in.ErrorAt(
          0,
          absl::StrCat("got the shape ", FormatShape(placed.shape()),
                       ", but the tensor's is ", FormatShape(tensor.shape())));
    }
  }
  *placed.mutable_shape() = tensor.shape();
  RETURN_IF_ERROR(TakePlacement(in, mesh, placed));
  return placed.dist_attr();
}

absl::StatusOr<int32_t> ParseMeshDim(absl::string_view text,
                                     const v1::ProcessMesh& mesh) {
  Cursor in(text);
  ASSIGN_OR_RETURN(const int32_t dim, TakeMeshDim(in, mesh));
  if (!in.AtEnd()) return in.Expected("the end");
  return dim;
}

absl::StatusOr<std::vector<int64_t>> ParseProcessIds(absl::string_view text) {
  Cursor in(text);
  std::vector<int64_t> ids;
  do {
    ASSIGN_OR_RETURN(const int64_t id, in.TakeNumber("a process id"));
    ids.push_back(id);
  } while (in.Take(","));
  if (!in.AtEnd()) return in.Expected("',' or the end");
  return ids;
}

absl::StatusOr<std::vector<v1::Cluster::Link>> ParseLinks(
    absl::string_view text) {
  std::vector<v1::Cluster::Link> links;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    // An exponent may have a plus too, but comes before the unit.
    const size_t plus = item.find('+', item.find('/'));
    ASSIGN_OR_RETURN(const double rate,
                     ParseBytesPerSecond(item.substr(0, plus)));
    links.emplace_back().set_bytes_per_second(rate);
    if (plus == item.npos) continue;
    ASSIGN_OR_RETURN(const double latency, ParseSeconds(item.substr(plus + 1)));
    links.back().set_latency_seconds(latency);
  }
  return links;
}

}  // namespace shardplan::cli
