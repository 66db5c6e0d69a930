"""A module of the scenarios' program, which Feedline's workers import afresh."""

import multiprocessing
import threading

options = {"scale": 1, "lock": threading.Lock()}
queue = multiprocessing.SimpleQueue()
