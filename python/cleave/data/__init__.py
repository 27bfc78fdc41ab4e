"""Batches from files, tables and arrays."""

from cleave.data.batches import Dataset as Dataset
from cleave.data.batches import dataset as dataset
from cleave.data.categories import hash as hash
from cleave.data.click_logs import write_click_logs as write_click_logs
from cleave.data.histories import Histories as Histories
from cleave.data.schema import Schema as Schema
