#pragma once

// The ops that autodiff and the passes emit or recognise by name, with what each must do.
// Their records are in operators/, and those that talk to another process in rpc/ops.
namespace cleave::ops {

// () {shape, value} -> float32 of that static shape.
inline constexpr const char* kFill = "fill";
// (x) -> x.
inline constexpr const char* kIdentity = "identity";
// (a, b, ...) -> their sum, left to right. The inputs have one type: dense float32 or int64,
// ragged, or sparse rows (united by id). Dense and sparse inputs of one shape may be mixed, giving
// dense.
inline constexpr const char* kSum = "sum";
// (x) -> the number of samples in x, which is dense or ragged, as a float32 scalar.
inline constexpr const char* kCount = "count";
// (total, normaliser) -> total / normaliser with broadcasting; 0, with gradient 0, where the
// normaliser is 0. Every mean is built from it, so passes can tell terms from normalisers.
inline constexpr const char* kNormalize = "normalize";
// (x, normaliser, ...) -> x, or NaN if any normaliser is 0 throughout. Only x gets a gradient.
inline constexpr const char* kNanIfZero = "nan_if_zero";
// (score, label, weight?) -> sparse rows: for each distinct score, under a 32-bit id that rises
// with it, the weight of its negatives and that of its positives.
inline constexpr const char* kAucHistogram = "auc_histogram";
// (score, label, group, weight?) -> int64[?, 3]: each sample's group, the bin of its score, and its
// weights as a negative and as a positive. Over several batches, the rows are joined.
inline constexpr const char* kGroupScores = "group_scores";
// (a, b) -> a in a step, and b while evaluating and predicting.
inline constexpr const char* kIfTraining = "if_training";
// (x, share) -> x. Its gradient for x is multiplied by the scalar share, which gets none.
inline constexpr const char* kScaleGradient = "scale_gradient";
// (x, ...) -> nothing. Throws NotFinite, naming the variable, if a dense or sparse input is not.
inline constexpr const char* kCheckFinite = "check_finite";
// (weights) -> nothing. Throws, naming the variable, if a float32 element is negative.
inline constexpr const char* kCheckWeights = "check_weights";
// (n) -> nothing. Ends the step here if the float32 scalar is 0.
inline constexpr const char* kSkipIfZero = "skip_if_zero";
// (counter) -> the int64 scalar plus one, in place.
inline constexpr const char* kIncrement = "increment";

// (table or static 2-D value, dense or ragged ids) -> the ids' shape plus the row's width.
// Checks the ids against the bound. Its gradient is sparse rows, without the padding id.
inline constexpr const char* kLookup = "lookup";
// (ids, ...) {table, num_rows?, padding_id?} -> int64[?] of the distinct ids in order of first
// appearance, then for each input, in its type, the positions in that list; -1 for padding.
// Checks the ids as lookup does; `table` is the name for the message. With {parts}, a last
// output has the pserver that owns each distinct id.
inline constexpr const char* kDeduplicate = "deduplicate";
// (float32[?, width], positions) -> what lookup gives. The gradient of the rows is dense.
inline constexpr const char* kGather = "gather";
// (int64[?] of distinct ids, float32[?, width]) {shape} -> sparse rows of a whole of that shape.
inline constexpr const char* kAsSparse = "as_sparse";
// (int64[?] of ids or sparse rows, their owners?) {parts, shards?} -> one part per pserver, keeping
// order. `shards` is the table's, if that has fewer than kLogicalShards.
inline constexpr const char* kSplitIds = "split_ids";
// (int64[?] of ids, float32[?, width] for each part of split_ids) {shards?} -> the rows in the ids'
// order. With {by_owner = true} the first input has the ids' owners instead.
inline constexpr const char* kMergeIds = "merge_ids";
// (static dense, or sparse rows) {rows} -> consecutive blocks of those many rows each.
// The ids of a sparse block count from its first row.
inline constexpr const char* kSplit = "split";
// (x) {shape} -> a view of x.
inline constexpr const char* kReshape = "reshape";
// (x, ...) {axis} -> joined along an axis of known length.
inline constexpr const char* kConcat = "concat";

// The ops that mix samples. An input of [?, ...] has those of all trainers.
// ([batch, k], [batch or ?, k]) -> [batch, ?]: each sample of the first with every one of the
// second.
inline constexpr const char* kPairwiseDot = "pairwise_dot";
// (int64[batch] of items, [batch, 1] of how often each was seen before?) -> [batch, ?], to be added
// to a pairwise_dot. It hides the copies of each sample's own item and, with the second input,
// makes the log Q correction. If those are of all trainers, a last input has this one's places.
inline constexpr const char* kInBatchOffsets = "in_batch_offsets";
// (x) -> int64[batch] of 0, 1, 2, ...
inline constexpr const char* kSampleIndex = "sample_index";
// (ids) {count, padding_id?} -> int64[count] of those that are not padding, drawn with replacement.
inline constexpr const char* kDrawIds = "draw_ids";
// (x, float32[trainers] of their samples) {trainer} -> [?, ...]: x at its place, among zeros.
inline constexpr const char* kPlaceSamples = "place_samples";

// (float32 scalar per trainer) -> their total, and float32[trainers] of them all. An absent input
// counts as 0.
inline constexpr const char* kShares = "shares";
// (dense or sparse rows, one per trainer) -> the sum of those present, in Merger's order.
// Sparse inputs can follow dense ones. With {weighted = true} the first input has each one's
// weight, and the result is their weighted mean, or 0 if there is no weight.
// A sparse row is in the result even if its weight is 0. Throws if no input is present.
inline constexpr const char* kMerge = "merge";

// () {ops, least, most} -> nothing. The next so many ops can run on tiles of `least` to `most`
// samples, whose results are then joined or added up. See can_run_in_tiles.
inline constexpr const char* kTiles = "tiles";

// (x, ...) {pserver, names, phase} -> nothing. Adds values to the next request to that pserver,
// which takes them as the inputs `names` of its block `phase`.
inline constexpr const char* kSend = "send";
// (x, ...) {pservers} -> nothing. Lets each value set out for its pserver now, so that the `send`
// that follows need only refer to it.
inline constexpr const char* kSendAhead = "send_ahead";
// () {pserver, frozen?} -> that pserver's variables of the same names, after the next exchange.
inline constexpr const char* kRecv = "recv";
// (ids) {pserver, table} -> their rows, after the next exchange.
inline constexpr const char* kPrefetch = "prefetch";
// () -> nothing. Sends one request to each pserver that has any, and waits for the replies.
inline constexpr const char* kExchange = "exchange";
// (x, ...) {pserver, names, phase} -> each summed over the trainers in this step: a send, a recv
// and an exchange in one op, so that the gradient can pass through.
inline constexpr const char* kReduce = "reduce";
// (x) {round, trainer} -> x summed over the trainers in this step, by pserver 0. Its gradient is
// summed too, in the same round's phase.
inline constexpr const char* kAllReduce = "all_reduce";
// () {phases, grad_to_block, prefetch} -> nothing. Attaches the program's blocks to the pserver.
inline constexpr const char* kListenAndServe = "listen_and_serve";

}  // namespace cleave::ops
