"""An exported model on onnxruntime, as a runtime of MLServer's."""

import numpy as np
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class OnnxModel(MLModel):
    async def load(self) -> bool:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(self.settings.parameters.uri, options)
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        feed: dict[str, np.ndarray] = {
            each.name: NumpyCodec.decode_input(each) for each in payload.inputs
        }
        (scores,) = self._session.run(None, feed)
        output = NumpyCodec.encode_output("prediction", scores)
        return InferenceResponse(model_name=self.name, outputs=[output])
