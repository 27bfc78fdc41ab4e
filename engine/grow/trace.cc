#include "engine/grow/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <numeric>

#include "framework/ir/structural_ops.h"

namespace cleave::grow {
namespace {

using Inputs = std::vector<const Symbols*>;

bool is_one_of(const Op& op, std::initializer_list<std::string_view> types) {
  return std::ranges::find(types, op.type) != types.end();
}

bool is_flat_at_zero(const Op& op) { return is_one_of(op, {"relu", "square", "abs"}); }

bool keeps_zero(const Op& op) {
  return is_flat_at_zero(op) || is_one_of(op, {"gelu", "tanh", "log1p", "sqrt", "to_float"});
}

Symbol symbol_of(std::string_view name, const Attrs& attrs) {
  Symbol symbol = unknown(name);
  const auto add = [&](const auto& one) { symbol = chain(symbol, unknown(fmt::to_string(one))); };
  for (const auto& [key, value] : attrs) {
    add(key);
    std::visit(
        [&]<typename T>(const T& held) {
          if constexpr (std::is_class_v<T> && !std::is_same_v<T, std::string>) {
            std::ranges::for_each(held, add);
          } else {
            add(held);
          }
        },
        value);
  }
  return symbol;
}

Ints steps(int64_t count, int64_t stride) {
  Ints offsets(count);
  for (int64_t place = 0; place < count; ++place) offsets[place] = place * stride;
  return offsets;
}

Offsets own_offsets(const Symbols& x) {
  Offsets offsets;
  for (int axis = 0; axis < x.shape.rank(); ++axis) {
    offsets.push_back(steps(x.shape[axis], x.stride(axis)));
  }
  return offsets;
}

// Where each element of `shape` is in x, leaving out the last `left_out` axes of both.
Ints broadcast(const Symbols& x, const Shape& shape, int left_out = 0) {
  Offsets offsets;
  for (int axis = 0; axis < shape.rank() - left_out; ++axis) {
    const int own = axis + x.shape.rank() - shape.rank();
    offsets.push_back(steps(shape[axis], own < 0 || x.shape[own] == 1 ? 0 : x.stride(own)));
  }
  return spread(offsets);
}

bool broadcasts(const Shape& from, const Shape& to) {
  for (int back = 1; back <= from.rank(); ++back) {
    const int64_t length = from[from.rank() - back];
    if (length != 1 && (back > to.rank() || length != to[to.rank() - back])) return false;
  }
  return true;
}

void pick(const Symbols& x, const Offsets& offsets, Symbols& out) {
  std::ranges::transform(spread(offsets), out.elements.begin(),
                         [&](int64_t at) { return x.elements[at]; });
}

void select(const Op& op, const Symbols& x, Symbols& out) {
  const int axis = op.attrs.get<int64_t>("axis");
  Ints places(out.shape[axis]);
  if (op.type == "take") {
    places = op.attrs.get<Ints>("indices");
  } else {
    std::iota(places.begin(), places.end(), op.attrs.get<int64_t>("start"));
  }
  for (int64_t& place : places) place *= x.stride(axis);
  Offsets offsets = own_offsets(x);
  offsets[axis] = std::move(places);
  pick(x, offsets, out);
}

void transpose(const Op& op, const Symbols& x, Symbols& out) {
  const Offsets own = own_offsets(x);
  Offsets offsets;
  for (const int64_t axis : op.attrs.get<Ints>("axes")) offsets.push_back(own[axis]);
  pick(x, offsets, out);
}

void concat(const Op& op, const Inputs& in, Symbols& out) {
  const int axis = op.attrs.get<int64_t>("axis");
  auto next = out.elements.begin();
  for (int64_t outer = 0; next != out.elements.end(); ++outer) {
    for (const Symbols* part : in) {
      const int64_t run = part->shape.elements(axis);
      next = std::copy_n(part->elements.begin() + (outer * run), run, next);
    }
  }
}

// The terms along the batch or a list each get an unknown factor, which stands for how many there
// really are.
void reduce(const Ints& axes, double scale, const Shape& declared, const Symbols& x, Symbols& out) {
  Offsets targets(x.shape.rank());
  std::vector<Symbol> terms = x.elements;
  int64_t stride = 1;
  for (int axis = x.shape.rank() - 1; axis >= 0; --axis) {
    const bool is_summed = std::ranges::count(axes, axis) > 0;
    targets[axis] = steps(x.shape[axis], is_summed ? 0 : stride);
    if (!is_summed) stride *= x.shape[axis];
    if (!is_summed || declared[axis] >= 0) continue;
    const Symbol counted = declared[axis] == kBatch ? unknown("batch") : x.list;
    for (int64_t at = 0; at < x.size(); ++at) {
      terms[at] = times(terms[at], chain(counted, x.place(at, axis)));
    }
  }
  const Symbol factor = exactly(scale);
  for (int64_t at = 0; const int64_t target : spread(targets)) {
    out.elements[target] = plus(out.elements[target], times(terms[at++], factor));
  }
}

void multiply_matrices(const Op& op, const Symbols& a, const Symbols& b, Symbols& out) {
  const int a_axis = summed_axis(op, 0, a.shape.rank());
  const int b_axis = summed_axis(op, 1, b.shape.rank());
  const int64_t a_step = a.stride(a_axis);
  const int64_t b_step = b.stride(b_axis);
  const int64_t row_step = op.attrs.flag("transpose_a") ? 1 : a.shape.back();
  const int64_t column_step = op.attrs.flag("transpose_b") ? b.shape.back() : 1;
  const int64_t rows = out.shape[out.shape.rank() - 2];
  const int64_t columns = out.shape.back();
  const Ints a_starts = broadcast(a, out.shape, 2);
  const Ints b_starts = broadcast(b, out.shape, 2);
  Symbol* sums = out.elements.data();
  for (size_t matrix = 0; matrix < a_starts.size(); ++matrix) {
    for (int64_t row = 0; row < rows; ++row, sums += columns) {
      for (int64_t term = 0; term < a.shape[a_axis]; ++term) {
        const Symbol left = a.elements[a_starts[matrix] + (row * row_step) + (term * a_step)];
        const Symbol* right = &b.elements[b_starts[matrix] + (term * b_step)];
        for (int64_t column = 0; column < columns; ++column) {
          sums[column] = plus(sums[column], times(left, right[column * column_step]));
        }
      }
    }
  }
}

void pad(const Op& op, const Symbols& x, Symbols& out) {
  const int64_t width = x.stride(1);
  const Symbol function = chain(symbol_of(op.type, op.attrs), x.list);
  for (int64_t at = 0; at < out.size(); ++at) {
    Symbol symbol = chain(function, at / width);
    bool is_zero = !op.attrs.has("value");
    for (int64_t entry = at % width; entry < x.size(); entry += width) {
      symbol = chain(symbol, x.elements[entry]);
      is_zero &= x.elements[entry] == 0;
    }
    out.elements[at] = is_zero ? 0 : symbol;
  }
}

void look_up_in_matrix(const Symbols& matrix, const Symbols& ids, Symbols& out) {
  const int64_t width = matrix.shape.back();
  std::vector<Symbol> columns(width);
  for (int64_t at = 0; at < matrix.size(); ++at) {
    Symbol& column = columns[at % width];
    if (matrix.elements[at] != 0) column = chain(chain(column, at / width), matrix.elements[at]);
  }
  for (int64_t at = 0; at < out.size(); ++at) {
    const Symbol column = columns[at % width];
    out.elements[at] = column == 0 ? 0 : chain(column, ids.elements[at / width]);
  }
}

void fill(const Op& op, Symbols& out) {
  if (op.attrs.has("integers")) {
    // A double would round a large id.
    std::ranges::transform(op.attrs.get<Ints>("integers"), out.elements.begin(),
                           [](int64_t number) { return chain(0, number); });
  } else if (op.attrs.has("values")) {
    std::ranges::transform(op.attrs.get<Reals>("values"), out.elements.begin(), exactly);
  } else {
    std::ranges::fill(out.elements, exactly(op.attrs.get_or("value", 0.0)));
  }
}

// Cuts the result and the inputs into `parts`. An element depends on all of its part of the inputs.
void mix(Symbol function, const Inputs& in, int64_t parts, Symbols& out) {
  const int64_t width = out.size() / parts;
  for (int64_t part = 0; part < parts; ++part) {
    Symbol symbol = function;
    for (const Symbols* x : in) {
      const int64_t count = x->size() / parts;
      symbol = chain(symbol, x->list);
      symbol = std::accumulate(x->elements.begin() + (part * count),
                               x->elements.begin() + ((part + 1) * count), symbol, chain);
    }
    for (int64_t at = 0; at < width; ++at) out.elements[(part * width) + at] = chain(symbol, at);
  }
}

}  // namespace

bool is_elementwise(const Op& op) {
  return keeps_zero(op) || is_one_of(op, {"add",
                                          "subtract",
                                          "multiply",
                                          "divide",
                                          "maximum",
                                          "minimum",
                                          "equal",
                                          "not_equal",
                                          "greater",
                                          "sigmoid",
                                          "softplus",
                                          "logit",
                                          "exp",
                                          "log",
                                          "scale",
                                          "to_int",
                                          "hash",
                                          "cross",
                                          "bucketize",
                                          "dropout_mask",
                                          "ones_like",
                                          "stop_gradient",
                                          ops::kIdentity,
                                          ops::kNormalize,
                                          "sigmoid_cross_entropy"});
}

bool is_matrix_product(const Op& op) { return is_one_of(op, {"matmul", "batch_matmul"}); }

int summed_axis(const Op& op, int input, int rank) {
  const bool is_last = input == 0 ? !op.attrs.flag("transpose_a") : op.attrs.flag("transpose_b");
  return rank - (is_last ? 1 : 2);
}

Trace::Trace(const Program& program, const Program& before, Facts facts)
    : program_(&program), facts_(std::move(facts)) {
  for (const Var& var : program.vars()) {
    if (var.role == Role::kInput) feed(var, before);
    if (var.is_table()) values_[var.name] = {};
  }
  for (const Op& op : program.ops(kForwardBlock)) waiting_.push_back(&op);
  run_ready();
}

const Symbols* Trace::find(const std::string& name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? nullptr : &found->second;
}

void Trace::set(const std::string& name, Symbols value) {
  values_[name] = std::move(value);
  run_ready();
}

void Trace::feed(const Var& input, const Program& before) {
  Symbols& x = values_[input.name] = Symbols(input.type.shape);
  if (input.type.kind == VarKind::kRagged) x.list = unknown(input.name);
  const bool was_input = before.has_var(input.name) && before.var(input.name).role == Role::kInput;
  const Shape old = was_input ? Symbols(before.var(input.name).type.shape).shape : Shape();
  for (int64_t at = 0; at < x.size(); ++at) {
    // By its place on each axis, which stays when an axis gets longer.
    Symbol symbol = chain(unknown(input.name), static_cast<uint64_t>(input.type.dtype));
    bool is_new = !was_input;
    for (int axis = 0; axis < x.shape.rank(); ++axis) {
      const int64_t place = x.place(at, axis);
      symbol = chain(symbol, place);
      is_new |= axis < old.rank() && place >= old[axis];
    }
    x.elements[at] = symbol;
    if (is_new && input.type.dtype == DType::kInt64) new_ids_.insert(symbol);
  }
}

void Trace::run_ready() {
  std::vector<const Op*> later;
  for (const Op* op : waiting_) {
    Inputs in;
    for (const std::string& name : op->inputs) in.push_back(find(name));
    if (std::ranges::count(in, nullptr) > 0) {
      later.push_back(op);
      continue;
    }
    for (uint64_t number = 0; const std::string& name : op->outputs) {
      const Type& type = program_->var(name).type;
      Symbols out(type.shape);
      for (const Symbols* x : in) {
        if (type.kind == VarKind::kRagged && x->list != 0) out.list = x->list;
      }
      if (op->outputs.size() == 1) {
        run(*op, in, out);
      } else {
        mix(chain(symbol_of(op->type, op->attrs), number++), in, 1, out);
      }
      values_[name] = std::move(out);
    }
  }
  waiting_ = std::move(later);
}

void Trace::run(const Op& op, const Inputs& in, Symbols& out) {
  const auto fits = [&](const Symbols* x) { return broadcasts(x->shape, out.shape); };
  if (is_elementwise(op) && std::ranges::all_of(in, fits)) {
    run_elementwise(op, in, out);
  } else if (op.type == ops::kLookup && program_->var(op.inputs[0]).is_table()) {
    run_lookup(program_->var(op.inputs[0]), *in[1], out);
  } else if (op.type == ops::kLookup) {
    look_up_in_matrix(*in[0], *in[1], out);
  } else if (ignores_input(op)) {
    Symbols ones(in[0]->shape);
    std::ranges::fill(ones.elements, 1);
    multiply_matrices(op, ones, *in[1], out);
  } else if (is_matrix_product(op)) {
    multiply_matrices(op, *in[0], *in[1], out);
  } else if (op.type == ops::kReshape) {
    out.elements = in[0]->elements;
  } else if (op.type == ops::kConcat) {
    concat(op, in, out);
  } else if (is_one_of(op, {"slice", "take"})) {
    select(op, *in[0], out);
  } else if (op.type == "transpose") {
    transpose(op, *in[0], out);
  } else if (is_one_of(op, {"reduce_sum", "pool"})) {
    reduce(op.attrs.get_or("axes", Ints{1}), op.attrs.get_or("scale", 1.0),
           program_->var(op.inputs[0]).type.shape, *in[0], out);
  } else if (op.type == "pad") {
    pad(op, *in[0], out);
  } else if (is_one_of(op, {ops::kFill, "constant"})) {
    fill(op, out);
  } else if (is_one_of(op, {ops::kCount, "sample_index"})) {
    mix(unknown(op.type), {}, 1, out);
  } else if (is_one_of(op, {"softmax", "log_softmax"})) {
    mix(unknown(op.type), in, out.size() / out.shape.back(), out);
  } else {
    mix(symbol_of(op.type, op.attrs), in, 1, out);
  }
}

void Trace::run_elementwise(const Op& op, const Inputs& in, Symbols& out) {
  const Symbol function = symbol_of(op.type, op.attrs);
  const auto apply = [&](const auto& rule) {
    const Ints firsts = broadcast(*in.front(), out.shape);
    const Ints lasts = broadcast(*in.back(), out.shape);
    for (int64_t at = 0; at < out.size(); ++at) {
      out.elements[at] = rule(in.front()->elements[firsts[at]], in.back()->elements[lasts[at]]);
    }
  };
  if (op.type == "add") {
    apply(plus);
  } else if (op.type == "subtract") {
    apply(minus);
  } else if (op.type == "multiply") {
    apply(times);
  } else if (op.type == "scale") {
    apply([&](Symbol x, Symbol) { return times(x, exactly(op.attrs.get_or("factor", 1.0))); });
  } else if (is_one_of(op, {"divide", ops::kNormalize})) {
    apply([&](Symbol x, Symbol by) { return by == 1 ? x : times(x, chain(function, by)); });
  } else if (is_one_of(op, {"ones_like", "dropout_mask"})) {
    std::ranges::fill(out.elements, 1);
  } else if (is_one_of(op, {"stop_gradient", ops::kIdentity})) {
    out.elements = in[0]->elements;
  } else {
    const bool zero_stays = keeps_zero(op);
    // A bucket of a new id may well be that of an old one.
    const bool new_stays = is_one_of(op, {"cross", "hash"}) && !op.attrs.has("buckets");
    apply([&](Symbol a, Symbol b) {
      const Symbol result = zero_stays && a == 0 ? 0 : chain(chain(function, a), b);
      if (new_stays && (new_ids_.contains(a) || new_ids_.contains(b))) new_ids_.insert(result);
      return result;
    });
  }
  if (facts_.gradient_at != nullptr && is_flat_at_zero(op)) {
    const Symbols& before = *facts_.gradient_at->find(op.inputs[0]);
    for (int64_t at = 0; at < out.size(); ++at) {
      if (before.elements[at] == 0) out.elements[at] = 0;
    }
  }
}

void Trace::run_lookup(const Var& table, const Symbols& ids, Symbols& out) const {
  // What an id without a row reads as is part of what the table is.
  Attrs absent;
  if (const auto padding = table.padding_id()) absent.set("padding_id", *padding);
  bool absent_is_zero = table.trainable() && table.type.shape[0] < 0;
  if (!absent_is_zero) {
    const auto& init = table.attrs.get<std::string>("init");
    const auto& arguments = table.attrs.get<Reals>("init_args");
    absent_is_zero = init == "constant" && arguments == Reals{0};
    if (!absent_is_zero) absent.set(init, arguments);
    if (init != "constant") absent.set("seed", static_cast<int64_t>(program_->seed()));
  }
  const Symbol function = symbol_of(table.name + to_string(table.type), absent);
  const bool is_empty = facts_.empty_tables.contains(table.name);
  const int64_t width = out.shape.back();
  for (int64_t at = 0; at < out.size(); ++at) {
    const Symbol id = ids.elements[at / width];
    if (absent_is_zero && (is_empty || new_ids_.contains(id))) continue;
    out.elements[at] = chain(chain(function, id), at % width);
  }
}

}  // namespace cleave::grow
