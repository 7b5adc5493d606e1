"""`opencv4.py CFG WEIGHTS IMAGES.npz RESULTS.npz WIDTH HEIGHT`: what OpenCV 4's reader detects.

Each image gets rows of `x1, y1, x2, y2, label, score`, after NMS within each class.
"""

import sys

import cv2
import numpy as np

cfg, weights, inputs, output, *size = sys.argv[1:]
net, results = cv2.dnn.readNetFromDarknet(cfg, weights), []
for image in np.load(inputs).values():
    net.setInput(cv2.dnn.blobFromImage(image, 1 / 255, tuple(map(int, size))))
    slots = np.vstack(net.forward(net.getUnconnectedOutLayersNames()))
    rows, labels = np.nonzero(slots[:, 5:])
    scores, (centers, sizes) = slots[rows, 5 + labels], np.split(slots[rows, :4], 2, 1)
    boxes = np.hstack([centers - sizes / 2, sizes]) * np.tile(image.shape[1::-1], 2)
    kept = cv2.dnn.NMSBoxesBatched(boxes.tolist(), scores.tolist(), labels.tolist(), 0, 0.45)
    boxes[:, 2:] += boxes[:, :2]
    boxes = boxes.clip(0, np.tile(image.shape[1::-1], 2))
    results.append(np.column_stack([boxes, labels, scores])[np.array(kept, int)])
np.savez(output, *results)
